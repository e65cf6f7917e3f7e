"""Detects a step that changes the workflow's objects. A replay does not run the step, so it would lack the change."""

import marshal
import random
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from operator import is_
from types import CellType
from typing import Any, NamedTuple

from django_durable.engine.checks.outlines import SCALARS, outline, public_fields
from django_durable.engine.checks.step_inputs import Label
from django_durable.payloads.references import Reference

# A collection with more members is compared as a whole, if marshal can write it. That is some fifty times as fast.
_LARGE_COLLECTION = 100


class Part(NamedTuple):
    """An object within a step's inputs, with a shallow snapshot of its contents."""

    label: Label
    value: Any
    # The object's direct members. None unless it is plain data that has members.
    contents: list[Any] | None


def parts_of(values: Mapping[Label, Any]) -> Iterator[Part]:
    """Yield each object once, at any depth, apart from text and numbers."""
    seen: dict[int, object] = {}
    for label, root in values.items():
        pending = [root]
        while pending:
            value = pending.pop()
            if type(value) in SCALARS or id(value) in seen:
                continue
            seen[id(value)] = value
            contents = _contents_of(value)
            yield Part(label, value, contents)
            if contents and not SCALARS.issuperset(map(type, contents)):
                pending += contents


def _contents_of(value: Any) -> list[Any] | None:
    """Return a shallow snapshot of the object's members or state, or None if it is not plain data."""
    kind = type(value)
    if kind in (list, tuple, dict) and len(value) > _LARGE_COLLECTION:
        with suppress(ValueError):
            # Use version 2, since later versions of the format also depend on how many references an object has.
            return [marshal.dumps(value, 2)]
    if kind is defaultdict:
        # Skip empty values, since merely reading a missing key adds one.
        return [each for item in list(value.items()) if not _is_empty(item[1]) for each in item]
    if issubclass(kind, list | tuple | deque | set | frozenset):
        return list(value)
    if issubclass(kind, dict):
        return list(chain.from_iterable(list(dict.items(value))))
    if kind is CellType:
        with suppress(ValueError):
            return [value.cell_contents]
        return []
    if kind is bytearray:
        return [bytes(value)]
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return [hash(value.getstate())]
    fields = public_fields(value)
    return None if fields is None else list(chain.from_iterable(fields.items()))


def _is_empty(value: Any) -> bool:
    return type(value) in (list, dict, set, int) and not value


def _has_changed(part: Part) -> bool:
    """Return whether the object's contents differ from its snapshot."""
    before = part.contents or []
    after = _contents_of(part.value) or []
    if len(before) == len(after) and all(map(is_, before, after)):
        return False
    if isinstance(part.value, set):
        return set(before) != set(after)
    return outline(before) != outline(after)


def references_in(parts: Iterable[Part]) -> list[Reference]:
    """Return the references to model instances among the parts."""
    return [part.value for part in parts if type(part.value) is Reference]


class ChangeWatch:
    """Watches the inputs of one step call for changes, over all its attempts in a pass. Any thread may use it.

    Other branches may change the same objects while the step runs, which is harmless because a replay repeats it. So
    the watch is paused whenever workflow code runs.
    """

    def __init__(self, values: Mapping[Label, Any]) -> None:
        self._values = [values]
        self._lock = threading.Lock()
        self._is_in_attempt = False
        # The snapshot to compare with. None while the watch is paused, or no attempt is running.
        self._before: list[Part] | None = None
        self._changed: dict[int, Part] = {}
        # Every object in the call's inputs, as of the latest snapshot.
        self.parts: list[Part] = []

    @property
    def changed(self) -> list[Part]:
        """The objects that the step has changed so far."""
        return list(self._changed.values())

    def begin(self) -> None:
        """Take a snapshot before an attempt runs, unless that has been done already."""
        with self._lock:
            if not self._is_in_attempt:
                self._is_in_attempt = True
                self._take_snapshot()

    def include(self, copies: Mapping[Label, Any]) -> None:
        """Also watch these copies, which the attempt is given in place of the workflow's own objects."""
        with self._lock:
            self._values[1:] = [copies]
            if self._before is not None:
                self._before += parts_of(copies)

    def pause(self) -> None:
        """Note the changes so far, and stop watching until `resume`."""
        with self._lock:
            self._compare()

    def resume(self) -> None:
        """Take a new snapshot, if an attempt is still running."""
        with self._lock:
            if self._is_in_attempt:
                self._take_snapshot()

    def end(self) -> None:
        """Note the changes at the end of an attempt."""
        with self._lock:
            self._is_in_attempt = False
            self._compare()

    def _take_snapshot(self) -> None:
        self.parts = [part for values in self._values for part in parts_of(values)]
        self._before = list(self.parts)

    def _compare(self) -> None:
        """Note the objects that differ from the snapshot, and discard the snapshot."""
        for part in self._before or ():
            if part.contents is not None and _has_changed(part):
                self._changed.setdefault(id(part.value), part)
        self._before = None
