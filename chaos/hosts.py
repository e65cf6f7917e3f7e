"""The campaign with each worker on a host of its own, and with faults of the network and failovers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from chaos import ledger, servers
from chaos.campaign import WORKERS, Campaign, Process
from chaos.network import Network

HOSTS = [f"worker-{index}" for index in range(WORKERS)]
# For each 10,000 runs.
FAULTS = {
    "kill worker": 50,
    "kill sender": 15,
    "partition worker": 50,
    "lose a worker's answers": 25,
    "lose a worker's packets": 50,
    "lose the primary's packets": 15,
    "partition standby": 15,
    "fail over": 15,
}
# The percentages that are lost on the way to the host, and from it.
LOSSES = {
    "partition worker": (100, 100),
    "lose a worker's answers": (100, 0),
    "lose a worker's packets": (20, 20),
    "lose the primary's packets": (10, 10),
    "partition standby": (100, 100),
}
# Three leases.
SECONDS = 3


class AcrossHosts(Campaign):
    # Each new connection first waits out `connect_timeout` on the server that has vanished.
    recovery = 20

    def __init__(self, folder: Path, pair: servers.Pair, seed: int, runs: int, sabotage: str | None) -> None:
        super().__init__(folder, pair.url(), seed, runs, sabotage)
        self.pair, self.network = pair, pair.network

    def _faults(self) -> list[str]:
        return ["kill worker", "fail over"] * 4 if self.sabotage else self._shuffled(FAULTS)

    def _process(self, name: str, url: str, *arguments: object) -> Process:
        return super()._process(name, url, *arguments, prefix=self.network.on(name) if name in HOSTS else ())

    def _prepare_for(self, fault: str) -> None:
        if not fault.startswith("kill"):
            self._wait(lambda: all(each.is_up() for each in self.workers) and self.pair.is_replicated(), 60)

    def _cut_off(self, fault: str) -> None:
        since = ledger.now()
        if fault == "fail over":
            self._fail_over()
        else:
            server = self.pair.primary if "primary" in fault else self.pair.standby
            host = self.draw.choice(HOSTS) if "worker" in fault else server.host
            with self.network.losing(host, arriving=LOSSES[fault][0], leaving=LOSSES[fault][1]):
                self._wait(lambda: False, SECONDS)
            self._expect_workers(fault)
        ledger.note(self.folder, "cut", since=since)

    def _fail_over(self) -> None:
        """The primary loses its standby and goes on for a moment. Then it vanishes, and closes no connection."""
        assert self.pair.is_replicated()
        with ExitStack() as vanished:
            with self.network.losing(self.pair.standby.host, arriving=100, leaving=0):
                self._wait(lambda: False, self.draw.uniform(0.3, 1))
                vanished.enter_context(self.network.losing(self.pair.primary.host, arriving=100, leaving=100))
            self.pair.promote()
            self._expect_workers("a failover")
            # The old primary must be down before it can be reached again, or new connections would read its stale rows.
            self.pair.standby.stop("immediate")
        self.pair.renew_standby()

    def _expect_workers(self, fault: str) -> None:
        """The same processes as before write to the primary again."""
        since, pids = ledger.now(), ", ".join(str(each.popen.pid) for each in self.workers)
        beats = f"durable_workers WHERE pid IN ({pids}) AND beat_at > {since}"
        self._expect(lambda: self._count(beats) == WORKERS, f"after {fault}, a worker stayed away")
        slowest = f"most seconds to recover from {'a failover' if fault == 'a failover' else 'the network'}"
        self.counts[slowest] = max(self.counts[slowest], -(-(ledger.now() - since) // 10**6))


@contextmanager
def staged(folder: Path, seed: int, runs: int, sabotage: str | None) -> Iterator[Campaign]:
    network = Network([*HOSTS, *servers.HOSTS])
    with network.joined(), servers.pair_on(network, synchronous=not sabotage) as pair:
        yield AcrossHosts(folder, pair, seed, runs, sabotage)
