"""Works out from a run's tree, and the order of its outcomes, when each call was made and when it was cancelled.

A moment is an outcome's rank in that order: 0 is the run's start, and infinity is never.
"""

import heapq
from dataclasses import dataclass
from math import inf
from typing import Any

from chaos import trees
from chaos.trees import Node


@dataclass
class Call:
    node: Node
    checkpoint: Any
    made: float
    shown: float
    # When a race's winner, an error or a timeout cancelled its branch.
    cut: float = inf

    @property
    def status(self) -> str | None:
        return self.checkpoint and self.checkpoint.status

    @property
    def has_outcome(self) -> bool:
        return self.status in ("completed", "timed_out")

    def is_open_at(self, moment: float) -> bool:
        return self.made < moment <= min(self.shown, self.cut)


class Timeline:
    def __init__(self, tree: list[Node], history: list[Any], is_async: bool) -> None:
        self.is_async = is_async
        self.checkpoints = {each.path: each for each in history}
        shown = [each for each in history if each.seen or (each.seen is None and each.status != "cancelled")]
        # Outside branches a plain workflow has no `seen`, and its calls come in the order of their numbers.
        self.shown = sorted(shown, key=lambda each: (0 if is_async else int(each.path.split(":")[0]), each.seen or 0))
        self._moments = {each.path: moment for moment, each in enumerate(self.shown, 1)}
        self.calls: dict[str, Call] = {}
        self.end, self.outputs = self._branch(tree, 0)

    def returned(self) -> list[list[Any]]:
        """The path and the value of each call that returned to the workflow, in order."""
        calls = [self.calls[each.path] for each in self.shown]
        # A step in flight returns to a cancelled branch, but not to a cancelled task.
        returned = [each for each in calls if each.has_outcome and not (self.is_async and each.shown > each.cut)]
        return [[each.node["path"], _value(each)] for each in returned]

    def _branch(self, nodes: list[Node], moment: float) -> tuple[float, list[Any]]:
        """When it ended by itself, and with what."""
        outputs = []
        for node in nodes:
            moment, output = (self._group if "branches" in node else self._call)(node, moment)
            outputs.append(output)
        return moment, outputs

    def _call(self, node: Node, made: float) -> tuple[float, Any]:
        path = node["path"]
        call = self.calls[path] = Call(node, self.checkpoints.get(path), made, self._moments.get(path, inf))
        return (call.shown, _value(call)) if call.has_outcome else (inf, None)

    def _group(self, node: Node, moment: float) -> tuple[float, Any]:
        slots, ends, outputs = [moment] * (node.get("width") or len(node["branches"])), [], []
        for branch in node["branches"]:
            end, output = self._branch(branch, heapq.heappop(slots))
            heapq.heappush(slots, end)
            ends.append(end)
            outputs.append(output)
        if node["kind"] not in ("race", "timeout") and not node.get("raises"):
            return max(ends), outputs
        decider = 0 if node.get("raises") else ends.index(min(ends))
        end, calls = ends[decider], [self.calls[each["path"]] for each in trees.calls([node])]
        for call in calls:
            call.cut = min(call.cut, end)
        if not self.is_async:
            # It returns once its losers have unwound.
            end = max([end, *(each.shown for each in calls if each.checkpoint)])
        return end, [decider, outputs[decider]]


def _value(call: Call) -> Any:
    """Children's results follow from the plan, so the record is not taken on trust."""
    kind, size = call.node["kind"], call.node["size"]
    values = {"child": None, "join": 2 * size, "map": [2 * each for each in trees.map_inputs(size)]}
    return values.get(kind, call.checkpoint.result)
