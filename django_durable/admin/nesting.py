"""A page of the timeline as a tree: groups of branches, which hold rows and further groups."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from django.utils.translation import gettext as _

from django_durable.errors import printable
from django_durable.runs.checkpoint_model import branches_of

# Any deeper, and a phone has no width left for the text. A row below that carries the rest of its keys.
_DEPTH = 4


class _Branch(NamedTuple):
    path: str
    label: str
    is_task: bool

    @property
    def group(self) -> str:
        """The same for the branches of one `ctx.parallel` or `ctx.race`, and for tasks that follow each other."""
        return "tasks" if self.is_task else self.path.rpartition(":")[0]


class _Placed(NamedTuple):
    row: dict[str, Any]
    branches: list[_Branch]


def nest(rows: list[dict[str, Any]], earlier: Iterable[str | None], later: Iterable[str | None]) -> list[Any]:
    """`rows` are in reading order, between checkpoints with the `earlier` and `later` paths."""
    placed = [_Placed(row, _branches(row["checkpoint"].path)) for row in rows]
    begun, unfinished = ({path for each in paths for path, _label in branches_of(each)} for paths in (earlier, later))
    return list(_items(placed, 0, begun, unfinished))


def _branches(path: str | None) -> list[_Branch]:
    found = []
    for own, key in branches_of(path):
        part = own.rpartition(".")[2]
        is_task = ":" not in part
        found.append(_Branch(own, _("task %(number)s") % {"number": part} if is_task else printable(key), is_task))
    return found


def _items(placed: list[_Placed], depth: int, begun: set[str], unfinished: set[str]) -> Iterator[dict[str, Any]]:
    def group_of(each: _Placed) -> str:
        return each.branches[depth].group if depth < min(len(each.branches), _DEPTH) else ""

    for group, members in groupby(placed, group_of):
        if not group:
            yield from ({**each.row, "keys": [branch.label for branch in each.branches[depth:]]} for each in members)
            continue
        by_branch = groupby(members, lambda each: each.branches[depth])
        yield {
            "caption": _("Tasks") if group == "tasks" else _("Branches"),
            "branches": [_branch(branch, list(own), depth + 1, begun, unfinished) for branch, own in by_branch],
        }


def _branch(branch: _Branch, own: list[_Placed], depth: int, begun: set[str], unfinished: set[str]) -> dict[str, Any]:
    continued = branch.path in begun
    if len(own) == 1 and len(own[0].branches) == depth and not (continued or branch.path in unfinished):
        # A heading for each single call would bury the calls. A task's number says nothing, so it is left out.
        return {"entries": [{**own[0].row, "keys": [] if branch.is_task else [branch.label]}]}
    return {"label": branch.label, "continued": continued, "entries": list(_items(own, depth, begun, unfinished))}
