"""Tells the objects that outlive a pass, such as a module's list, from those that each replay makes again.

A step may change the former, since a replay finds the change still there.
"""

import functools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from django_durable.engine.checks.outlines import SCALARS

_SEARCHED = 50_000
_REMEMBERED = 1000

# The shared objects that steps have changed, by id. Each is kept alive, so that no other gets its id.
_changed_by_steps: dict[int, object] = {}


def is_changed_by_steps(value: object) -> bool:
    return id(value) in _changed_by_steps


def shared_among(changed: Collection[object], workflow: Callable[..., Any], step: Callable[..., Any]) -> set[int]:
    """Return the ids of those objects, which a step has changed, that outlive the pass."""
    wanted = {id(each) for each in changed if not is_changed_by_steps(each)}
    shared = set(map(id, changed)) - wanted
    # Not the step's closure, which may hold the workflow's local variables.
    roots = [workflow, *_globals_used_by(step)]
    for found in _reachable_from(roots) if wanted else ():
        if id(found) in wanted:
            shared.add(id(found))
            _remember(found)
            if wanted <= shared:
                break
    return shared


def _remember(value: object) -> None:
    if len(_changed_by_steps) >= _REMEMBERED:
        _changed_by_steps.pop(list(_changed_by_steps)[0], None)  # noqa: RUF015
    _changed_by_steps[id(value)] = value


def _reachable_from(roots: Iterable[object]) -> Iterator[object]:
    """Breadth first. Of a module or a class, it follows only the attributes that the functions met so far name."""
    queue = deque(roots)
    seen: dict[int, object] = {}
    names: set[str] = set()
    while queue and len(seen) < _SEARCHED:
        value = queue.popleft()
        kind = type(value)
        if kind in SCALARS or id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        if kind is FunctionType:
            names.update(_names_in(value.__code__))  # type: ignore[attr-defined]
        if issubclass(kind, ModuleType | type):
            queue.extend(member for name, member in list(vars(value).items()) if name in names)
        else:
            queue.extend(_held_by(value))


def _held_by(value: Any) -> Iterator[object]:
    kind = type(value)
    if kind is FunctionType:
        yield from _globals_used_by(value)
        yield from (*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__)
    elif kind is CellType:
        with suppress(ValueError):
            yield value.cell_contents
    elif kind is MethodType:
        yield from (value.__self__, value.__func__)
    elif issubclass(kind, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif issubclass(kind, dict):
        yield from list(dict.values(value))
    elif issubclass(kind, list | tuple | set | frozenset | deque):
        yield from list(value)
    elif kind.__module__ != "builtins":
        yield kind
    # Not vars(), which would have a proxy, such as a model instance's reference, do work.
    if getattr(kind, "__dictoffset__", 0):
        with suppress(AttributeError):
            yield from list(object.__getattribute__(value, "__dict__").values())


def _globals_used_by(function: Any) -> list[object]:
    if type(function) is not FunctionType:
        return []
    return [function.__globals__.get(name) for name in _names_in(function.__code__)]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
