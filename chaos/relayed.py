"""The campaign on one PostgreSQL server, which the workers reach through a relay."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psycopg

from chaos import database, ledger
from chaos.campaign import FAULTS, Campaign
from tools.postgres import Cluster
from tools.relay import Relay

# For each 10,000 runs.
SERVER_FAULTS = {"drop connections": 25, "restart server": 10, "silence connections": 25, "lose a COMMIT": 25}


class Relayed(Campaign):
    def __init__(
        self, folder: Path, cluster: Cluster, relay: Relay, seed: int, runs: int, sabotage: str | None
    ) -> None:
        super().__init__(folder, cluster.url(), seed, runs, sabotage)
        self.cluster, self.relay, self.workers_url = cluster, relay, relay.url
        # The connection for `_count`. A new one for every poll would take a twentieth of the machine.
        self._poller: psycopg.Connection[Any] | None = None

    def _count(self, rows: str) -> int:
        if self._poller is None or self._poller.closed:
            self._poller = psycopg.connect(self.url, autocommit=True)
        return int(self._poller.execute(f"SELECT count(*) FROM {rows}").fetchall()[0][0])

    def _faults(self) -> list[str]:
        faults = self._shuffled(FAULTS | SERVER_FAULTS)
        if self.sabotage == "limits":
            # They fail without a fault, and most faults would excuse an overlap.
            return ["kill worker"] * 4
        # A missing fence shows only when a paused worker comes back.
        return ["pause worker"] * len(faults) if self.sabotage == "fence" else faults

    def _prepare_for(self, fault: str) -> None:
        # Nothing watches the query with which a worker tests the database at its start. One that finds none exits.
        if fault in ("silence connections", "restart server"):
            self._wait(lambda: all(each.is_up() for each in self.workers), 60)

    def _cut_off(self, fault: str) -> None:
        since = ledger.now()
        if self._poller:
            self._poller.close()
        if fault == "drop connections":
            others = "FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
            database.query(self.url, f"SELECT pg_terminate_backend(pid) {others}")
        elif fault == "restart server":
            self.cluster.stop("immediate")
            self.cluster.start()
        elif fault == "silence connections":
            self._silence()
        else:
            self._lose_commit()
        ledger.note(self.folder, "cut", since=since)

    def _silence(self) -> None:
        links = self.relay.silence()
        self._expect(lambda: all(each.client_has_left for each in links), "a worker kept a silent connection")
        # These would use up max_connections. One in a transaction stays, or its locks would be freed for the engine.
        ports = [each.port for each in links]
        idle = f"FROM pg_stat_activity WHERE state = 'idle' AND client_port = ANY(ARRAY{ports}::int[])"
        database.query(self.url, f"SELECT pg_terminate_backend(pid) {idle}")

    def _lose_commit(self) -> None:
        lost, before = self.relay.lost, self.relay.lost_commits
        self.relay.lose_commit()
        if self._expect(lambda: len(lost) > before, "no worker sent a COMMIT to lose"):
            # Had the COMMIT arrived, the session would be idle, and nothing would end it.
            self._expect(lambda: lost[-1].server_has_left, "the transaction whose COMMIT was lost stayed open")
            self._expect(lambda: lost[-1].client_has_left, "a worker went on waiting for its lost COMMIT")


@contextmanager
def staged(folder: Path, seed: int, runs: int, sabotage: str | None) -> Iterator[Campaign]:
    with Cluster() as cluster, Relay(cluster.url()) as relay:
        yield Relayed(folder, cluster, relay, seed, runs, sabotage)
