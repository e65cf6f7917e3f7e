"""Two PostgreSQL servers, each on a host of its own: a primary, and a standby that is promoted in its place."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlencode

from chaos import database
from chaos.network import Network
from tools.postgres import Cluster

HOSTS = ("left", "right")
# As docs/how-to/deploying.md gives them.
OPTIONS = {
    "target_session_attrs": "read-write",
    "connect_timeout": 2,
    "keepalives_idle": 2,
    "keepalives_interval": 1,
    "tcp_user_timeout": 5000,
}


class Server(Cluster):
    def __init__(self, network: Network, host: str) -> None:
        super().__init__(listen_addresses=network.address(host), max_connections=300)
        self.host, self.address, self.port = host, network.address(host), 5432
        self.prefix = [*network.on(host), *self.prefix]

    def admit_others(self) -> None:
        with (self.folder / "data/pg_hba.conf").open("a") as rules:
            rules.write("host all all samenet trust\nhost replication all samenet trust\n")
        self._run("pg_ctl", "-D", "data", "reload")

    def follow(self, primary: "Server") -> None:
        """Throw away what this stopped server has, and start it again as a copy."""
        shutil.rmtree(self.folder / "data")
        self._run("pg_basebackup", "-D", "data", "-d", primary.url(), "-R", "--checkpoint=fast", "--no-sync")
        self.configure(listen_addresses=self.address, synchronous_standby_names="")
        self.start()

    def wait_for_standby(self) -> None:
        """From now on, no commit is acknowledged before a standby has flushed it."""
        self.configure(synchronous_standby_names="*")
        self._run("pg_ctl", "-D", "data", "reload")

    def promote(self) -> None:
        self._run("pg_ctl", "-D", "data", "-w", "promote")


class Pair:
    def __init__(self, network: Network, primary: Server, standby: Server, *, synchronous: bool) -> None:
        self.network, self.primary, self.standby, self.synchronous = network, primary, standby, synchronous

    def url(self) -> str:
        hosts = ",".join(map(self.network.address, HOSTS))
        return f"postgres://postgres@/postgres?{urlencode({'host': hosts, **OPTIONS})}"

    def renew_standby(self) -> None:
        self.standby.follow(self.primary)
        if self.synchronous:
            self.primary.wait_for_standby()

    def is_replicated(self) -> bool:
        states = database.query(
            self.primary.url(), "SELECT sync_state FROM pg_stat_replication WHERE state = 'streaming'"
        )
        return [each.sync_state for each in states] == ["sync" if self.synchronous else "async"]

    def promote(self) -> None:
        self.standby.promote()
        self.primary, self.standby = self.standby, self.primary


@contextmanager
def pair_on(network: Network, *, synchronous: bool) -> Iterator[Pair]:
    with Server(network, HOSTS[0]) as primary, Server(network, HOSTS[1]) as standby:
        primary.admit_others()
        pair = Pair(network, primary, standby, synchronous=synchronous)
        standby.stop("immediate")
        pair.renew_standby()
        yield pair
