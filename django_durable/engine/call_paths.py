"""Identifies each call by a path that is the same on every pass, whatever the order in which branches run."""

from collections import Counter
from operator import attrgetter
from urllib.parse import quote

from django_durable.engine.history import Entry


class Branch:
    """Numbers the calls of the workflow's own function, of a branch of `ctx.parallel` or `ctx.race`, or of a task.

    A call's path is its branch's path plus its number in the branch: "3:paid.2" is the second call of the branch "paid"
    of the workflow's third call. Replay matches by path. Idempotency keys use the names in `lineage` instead, because a
    patch does not shift names.
    """

    __slots__ = ("_calls", "_counts", "lineage", "prefix", "uncounted")

    def __init__(self, prefix: str = "", lineage: tuple[str, ...] = ()) -> None:
        self.prefix = prefix
        self.lineage = lineage
        # Replayed calls that are not in `_counts` yet. Few passes need the counts, and counting would slow every
        # replay.
        self.uncounted: list[Entry] = []
        self._calls = 0
        self._counts: dict[tuple[str, str], int] = {}

    def next_path(self) -> str | int:
        """Count a new call, and return its path."""
        self._calls += 1
        return f"{self.prefix}{self._calls}" if self.prefix else self._calls

    def peek_path(self) -> str | int:
        """Return the path that the next call will get, without counting a call."""
        return f"{self.prefix}{self._calls + 1}" if self.prefix else self._calls + 1

    def count(self, kind: str, name: str) -> int:
        """Count a call, and return its number, from 1, among the branch's calls of that kind and name."""
        counts = self._counts
        if self.uncounted:
            for key, more in Counter(map(attrgetter("kind", "name"), self.uncounted)).items():
                counts[key] = counts.get(key, 0) + more
            self.uncounted.clear()
        number = counts.get((kind, name), 0) + 1
        counts[kind, name] = number
        return number

    def fork(self, kind: str, labels: list[str]) -> list["Branch"]:
        """Return a new branch for each label of one `ctx.parallel` or `ctx.race`."""
        path = self.next_path()
        lineage = (*self.lineage, kind, str(self.count(kind, "")))
        return [Branch(f"{path}:{quote(each, safe='').replace('.', '%2E')}.", (*lineage, each)) for each in labels]

    def task(self, name: str) -> "Branch":
        """Return a new branch for an asyncio task."""
        return Branch(f"{self.next_path()}.", (*self.lineage, "task", name, str(self.count("task", name))))
