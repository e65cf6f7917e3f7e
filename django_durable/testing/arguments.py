"""Notices a step that changes its arguments in place."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import suppress
from functools import partial
from typing import Any

from django_durable import limits
from django_durable.calls.builder import State
from django_durable.payloads.storable import members_of
from django_durable.replay.runner import StepCall


class Arguments:
    """The data that a step is given, as it stood before the call. Other objects, such as models, are left alone."""

    def __init__(self, call: StepCall, workflow: Callable[..., Any]) -> None:
        bound = call.fn if isinstance(call.fn, partial) else partial(call.fn)
        given: dict[Any, Any] = {**dict(enumerate((*bound.args, *call.args), 1)), **bound.keywords, **call.kwargs}
        # What outlives the pass keeps its changes, as a list in which a test collects calls does.
        self._lasting = {id(each) for each in _surroundings(workflow)}
        # The builder gives each entry a copy.
        self._given = {label: value for label, value in given.items() if not isinstance(value, State)}
        self._before = {label: self._outline(value, ()) for label, value in self._given.items()}

    def changed(self) -> list[str]:
        return [repr(label) for label, value in self._given.items() if self._outline(value, ()) != self._before[label]]

    def _outline(self, value: Any, within: tuple[int, ...]) -> Any:
        if isinstance(value, str | bytes | int | None):
            return value
        if id(value) in self._lasting or id(value) in within or len(within) > limits.PAYLOAD_DEPTH:
            return id(value)
        if isinstance(value, Set | bytearray | float):
            return repr(value)
        # Reading another kind of mapping, such as a session, may do work or change it.
        members = None if isinstance(value, Mapping) and not isinstance(value, dict) else members_of(value)
        if members is None:
            return _Same(value)
        return [(key, self._outline(member, (*within, id(value)))) for key, member in members]


class _Same:
    """Equal only for the very same object, which it keeps alive. The object's own == may not give a boolean."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def _surroundings(workflow: Callable[..., Any]) -> Iterator[Any]:
    inner = inspect.unwrap(workflow)
    yield from getattr(inner, "__globals__", {}).values()
    for cell in getattr(inner, "__closure__", None) or ():
        with suppress(ValueError):
            yield cell.cell_contents
