"""The campaign on a PostgreSQL server whose clock jumps forward, by many leases each time."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from chaos import ledger
from chaos.campaign import Campaign
from tools.postgres import ClusterWithClock

# For each 10,000 runs.
FAULTS = {"kill worker": 100, "jump of the clock": 200}


class Jumping(Campaign):
    def __init__(self, folder: Path, cluster: ClusterWithClock, seed: int, runs: int, sabotage: str | None) -> None:
        super().__init__(folder, cluster.url(), seed, runs, sabotage)
        self.cluster = cluster
        self.ahead = 0

    def _faults(self) -> list[str]:
        return self._shuffled(FAULTS)

    def _prepare_for(self, fault: str) -> None:
        # A worker that has not read the clock yet cannot know of a jump.
        if fault == "jump of the clock":
            self._wait(lambda: all(each.is_up() for each in self.workers), 60)

    def _cut_off(self, fault: str) -> None:
        """Move the clock. The checker excuses no repeated step or lost lease for that."""
        seconds = self.draw.randint(2, 10)
        self.ahead += seconds
        by = seconds * 1_000_000
        ledger.note(self.folder, "jump", at=ledger.now() + by, by=by)
        self.cluster.set_offset(self.ahead)


@contextmanager
def staged(folder: Path, seed: int, runs: int, sabotage: str | None) -> Iterator[Campaign]:
    with ClusterWithClock() as cluster, mock.patch.dict(os.environ, {ledger.CLOCK: str(cluster.folder / "offset")}):
        yield Jumping(folder, cluster, seed, runs, sabotage)
