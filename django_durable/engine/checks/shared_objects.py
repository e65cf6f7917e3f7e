"""Tells the objects that outlive a pass, such as a module's list, from those that each replay makes again.

A step may change an object that outlives the pass, since a replay finds the change still there.
"""

import functools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from django_durable.engine.checks.outlines import SCALARS

_MAX_SEARCHED = 50_000
_MAX_REMEMBERED = 1000

# The shared objects that steps have changed, by id. Each is kept alive, so that its id is not reused.
_changed_by_steps: dict[int, object] = {}


def is_changed_by_steps(value: object) -> bool:
    """Return whether this is a shared object that a step in this process is known to have changed."""
    return id(value) in _changed_by_steps


def shared_among(changed: Collection[object], workflow: Callable[..., Any], step: Callable[..., Any]) -> set[int]:
    """Return the ids of the changed objects that outlive the pass, and remember those objects."""
    wanted = {id(each) for each in changed if not is_changed_by_steps(each)}
    shared = set(map(id, changed)) - wanted
    # Do not search the step's closure, which may hold the workflow's local variables.
    roots = [workflow, *_globals_used_by(step)]
    for found in _reachable_from(roots) if wanted else ():
        if id(found) in wanted:
            shared.add(id(found))
            _remember(found)
            if wanted <= shared:
                break
    return shared


def _remember(value: object) -> None:
    """Add the object to `_changed_by_steps`, dropping the oldest entry if that is full."""
    if len(_changed_by_steps) >= _MAX_REMEMBERED:
        _changed_by_steps.pop(list(_changed_by_steps)[0], None)  # noqa: RUF015
    _changed_by_steps[id(value)] = value


def _reachable_from(roots: Iterable[object]) -> Iterator[object]:
    """Yield the objects that can be reached from the roots, breadth first.

    In a module or a class, follow only the attributes that the functions found so far mention.
    """
    queue = deque(roots)
    seen: dict[int, object] = {}
    names: set[str] = set()
    while queue and len(seen) < _MAX_SEARCHED:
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
    """Yield the objects that the value refers to directly."""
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
    # Avoid vars(), which would make a proxy do work, such as a model reference loading its row.
    if getattr(kind, "__dictoffset__", 0):
        with suppress(AttributeError):
            yield from list(object.__getattribute__(value, "__dict__").values())


def _globals_used_by(function: Any) -> list[object]:
    """Return the values of the globals that a plain function's code mentions."""
    if type(function) is not FunctionType:
        return []
    return [function.__globals__.get(name) for name in _names_in(function.__code__)]


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names in the code, and in the code nested in it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
