"""How a call is known again on every pass, whatever the order in which branches happen to run."""

from collections import Counter
from operator import attrgetter
from urllib.parse import quote

from django_durable.engine.history import Entry


class Branch:
    """The workflow's own function, a branch of `ctx.parallel` or `ctx.race`, or a task.

    A call's path is its branch's, and its count within that: "3:paid.2" is the second call of the branch "paid" of
    the workflow's third. Replay matches by path. Idempotency keys follow names instead, which a patch does not move.
    """

    __slots__ = ("_calls", "_counts", "lineage", "prefix", "uncounted")

    def __init__(self, prefix: str = "", lineage: tuple[str, ...] = ()) -> None:
        self.prefix = prefix
        self.lineage = lineage
        # Calls that were only replayed. Few passes need their count, and counting would slow every replay.
        self.uncounted: list[Entry] = []
        self._calls = 0
        self._counts: dict[tuple[str, str], int] = {}

    def next_path(self) -> str | int:
        self._calls += 1
        return f"{self.prefix}{self._calls}" if self.prefix else self._calls

    def coming_path(self) -> str | int:
        return f"{self.prefix}{self._calls + 1}" if self.prefix else self._calls + 1

    def count(self, kind: str, name: str) -> int:
        """Which call this is, from 1, among the branch's calls of that kind and name."""
        counts = self._counts
        if self.uncounted:
            for key, more in Counter(map(attrgetter("kind", "name"), self.uncounted)).items():
                counts[key] = counts.get(key, 0) + more
            self.uncounted.clear()
        number = counts[kind, name] = counts.get((kind, name), 0) + 1
        return number

    def fork(self, kind: str, labels: list[str]) -> list["Branch"]:
        """The branches of one `ctx.parallel` or `ctx.race`."""
        path, lineage = self.next_path(), (*self.lineage, kind, str(self.count(kind, "")))
        return [Branch(f"{path}:{quote(each, safe='').replace('.', '%2E')}.", (*lineage, each)) for each in labels]

    def task(self, name: str) -> "Branch":
        return Branch(f"{self.next_path()}.", (*self.lineage, "task", name, str(self.count("task", name))))
