"""What a workload may ask of a system.

Every system defines five workflows, each of which takes one integer:

- `three_steps(value)` calls `advance` three times and returns `value + 3`.
- `listen(key)` adds up signals, calling `receive` for each, until one carries `LAST` or more.
- `nap(key)` sleeps for `SLEEP_SECONDS`, then calls `wake`.
- `waits(key)` calls `advance`, sleeps for `PAUSE_SECONDS`, takes a signal, and calls `advance` on the sum of the two.
- `awaits(value)` is async. It awaits `await_provider` as its one step and returns `value + 1`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from benchmarks.checks import expect
from benchmarks.databases import Postgres, Sqlite
from benchmarks.processes import Process

Goal = Literal["throughput", "waiting", "awaiting", "latency", "lateness", "footprint"]
Settings = Mapping[str, Any]


class System(ABC):
    """A client of one database. It lives in a trial's own process, apart from the worker."""

    tuning: ClassVar[Mapping[Goal, Settings]]

    def __init__(self, server: Postgres | Sqlite, url: str, overrides: Settings, scale: float) -> None:
        self.server = server
        self.url = url
        self.overrides = overrides
        self.scale = scale

    @abstractmethod
    def install(self) -> None:
        """Create the schema."""

    @abstractmethod
    def connect(self) -> None: ...

    @abstractmethod
    def command(self, settings: Settings) -> list[str]:
        """The module and arguments that run one worker process."""

    @abstractmethod
    def start(self, workflow: str, argument: int) -> str:
        """Commit one queued run and return its id."""

    @abstractmethod
    def signal(self, run_id: str, key: int, index: int, payload: int) -> None:
        """Commit signal number `index` for the `listen` or `waits` run that was started with `key`."""

    @abstractmethod
    def stored(self, run_ids: Sequence[str]) -> int:
        """How many of these runs the database holds."""

    @abstractmethod
    def parked(self, run_ids: Sequence[str]) -> int:
        """How many of these runs have recorded that they wait."""

    @abstractmethod
    def checkpoints(self, run_ids: Sequence[str]) -> int: ...

    @abstractmethod
    def completed(self, run_ids: Sequence[str]) -> set[str]: ...

    @abstractmethod
    def results(self, run_ids: Sequence[str]) -> dict[str, Any]: ...

    def sized(self, count: int, least: int = 1) -> int:
        return max(least, round(count * self.scale))

    def worker(self, goal: Goal, **settings: Any) -> Process:
        return Process(*self.command({**self.tuning[goal], **settings, **self.overrides}))

    def wait_parked(self, worker: Process, run_ids: Sequence[str]) -> None:
        every = 0.005 + len(run_ids) / 10_000
        worker.wait_until(lambda: self.parked(run_ids) == len(run_ids), "the runs to park", every=every)

    def wait_completed(self, worker: Process, run_ids: Sequence[str], every: float = 0.002) -> None:
        left = set(run_ids)

        def none_left() -> bool:
            left.difference_update(self.completed(list(left)))
            return not left

        worker.wait_until(none_left, "the runs to complete", every=every)

    def expect_results(self, worker: Process, expected: Mapping[str, Any]) -> None:
        self.wait_completed(worker, list(expected), every=0.02)
        results = self.results(list(expected))
        for run_id, result in expected.items():
            expect(results.get(run_id), result, f"the result of run {run_id}")

    def warm_up(self, worker: Process) -> None:
        """Return once the worker has started and done some work, so that neither is timed."""
        self.expect_results(worker, {self.start("three_steps", value): value + 3 for value in range(10)})
