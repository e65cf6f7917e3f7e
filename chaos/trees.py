"""The operations of a run with branches: a tree of groups and calls, each call with the path that it must get."""

import random
from collections.abc import Iterator
from itertools import count
from typing import Any

Node = dict[str, Any]

_CALLS = {
    "step": 4,
    "awaited": 1.5,
    "flaky": 1.5,
    "atomic": 4,
    "write": 1,
    "sleep": 2,
    "wait": 1.5,
    "bounded": 1.5,
    "child": 0.6,
    "map": 0.4,
}
_GROUPS = {"parallel": 4, "race": 2, "deadline": 1.5, "reminders": 1.5}
_ASYNC_GROUPS = {**_GROUPS, "parallel": 1, "gather": 3, "taskgroup": 3, "timeout": 3}
# Async steps that await for 200 to 600 ms, or until their timeout.
SLOW_CALLS = {"slow": 4, "querying": 3, "timed": 2, "overrunning": 0.5}
_REMINDERS = 3
MAP_WIDTH = 3


class Grower:
    """A `lane` names a wait's token. Waits that can be open together differ in it, and later ones use it again."""

    def __init__(self, draw: random.Random, is_async: bool) -> None:
        self.draw, self.is_async = draw, is_async

    def tree(self) -> list[Node]:
        kinds = [self._group_kind(), *(self._kind(0.4) for _ in range(self.draw.randint(0, 2)))]
        self.draw.shuffle(kinds)
        return self._branch(kinds, "", "", may_lose=False)

    def slow_steps(self) -> list[Node]:
        """Return a slow async step, many branches of two such steps, and one more step."""
        paths = map(str, count(1))
        first = self._call(self._pick(SLOW_CALLS), paths, "", may_lose=False)
        bodies = [[self._pick(SLOW_CALLS) for _ in range(2)] for _ in range(self.draw.randint(5, 20))]
        group = self._side_by_side(bodies, paths)
        return [first, group, self._call(self._pick(SLOW_CALLS), paths, "", may_lose=False)]

    def many_waits(self) -> list[Node]:
        """Return three branches that each take ten signals, which makes a history that every worker caches."""
        bodies = [["wait", self.draw.choice(["atomic", "write"])] * 10 for _ in range(3)]
        return [self._side_by_side(bodies, map(str, count(1)))]

    def _side_by_side(self, bodies: list[list[str]], paths: Iterator[str]) -> Node:
        kind = self.draw.choice(["gather", "taskgroup"]) if self.is_async else "parallel"
        branches = self._branches(kind, bodies, paths, "", may_lose=False)
        return {"kind": kind, "branches": branches, "raises": False, "width": None}

    def _pick(self, weights: dict[str, float]) -> str:
        return self.draw.choices(list(weights), list(weights.values()))[0]

    def _group_kind(self) -> str:
        return self._pick(_ASYNC_GROUPS if self.is_async else _GROUPS)

    def _kind(self, share_of_groups: float) -> str:
        return self._group_kind() if self.draw.random() < share_of_groups else self._pick(_CALLS)

    def _branch(self, kinds: list[str], prefix: str, lane: str, may_lose: bool) -> list[Node]:
        paths = (f"{prefix}{number}" for number in count(1))
        return [(self._group if kind in _ASYNC_GROUPS else self._call)(kind, paths, lane, may_lose) for kind in kinds]

    def _call(self, kind: str, paths: Iterator[str], lane: str, may_lose: bool) -> Node:
        # A cancelled task never gets its step's result, so it could not register the undo step.
        if kind == "atomic" and self.is_async and may_lose:
            kind = "write"
        node = {"kind": kind, "path": next(paths), "size": self.draw.randint(1, 400), "lane": lane}
        if kind == "child":
            return {"kind": "series", "branches": [[node, {**node, "kind": "join", "path": next(paths)}]]}
        return node

    def _group(self, kind: str, paths: Iterator[str], lane: str, may_lose: bool) -> Node:
        draw = self.draw
        if kind == "timeout":
            calls = "sleep", draw.choice(["wait", "wait", "step", "awaited", "write"])
            return {"kind": kind, "branches": [[self._call(each, paths, lane, True)] for each in calls]}
        if kind in ("deadline", "reminders"):
            kind, bodies = "race", [["wait"], ["sleep"] if kind == "deadline" else ["sleep", "step"] * _REMINDERS]
        else:
            nesting = 0 if lane.count("/") else 0.15
            bodies = [[self._kind(nesting) for _ in range(draw.randint(1, 2))] for _ in range(draw.randint(2, 3))]
        # The first branch ends in an error, which cancels the others and is then caught.
        raises = kind in ("parallel", "taskgroup") and draw.random() < 0.25
        width = 2 if kind == "parallel" and not raises and draw.random() < 0.3 else None
        branches = self._branches(kind, bodies, paths, lane, may_lose or raises or kind == "race")
        return {"kind": kind, "branches": branches, "raises": raises, "width": width}

    def _branches(
        self, kind: str, bodies: list[list[str]], paths: Iterator[str], lane: str, may_lose: bool
    ) -> list[list[Node]]:
        own = None if kind in ("gather", "taskgroup") else next(paths)
        return [
            self._branch(body, f"{own}:{index}." if own else f"{next(paths)}.", f"{lane}/{index}", may_lose)
            for index, body in enumerate(bodies)
        ]


def calls(nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        if "branches" in node:
            for branch in node["branches"]:
                yield from calls(branch)
        else:
            yield node


def map_inputs(size: int) -> range:
    return range(size, size + MAP_WIDTH)
