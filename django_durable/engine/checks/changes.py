"""Notices a step that changes the workflow's objects. A replay does not run the step, so it would lack the change."""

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
_MANY = 100


class Part(NamedTuple):
    """An object within what a step is given."""

    label: Label
    value: Any
    # What it holds directly. None unless it is plain data that has members.
    contents: list[Any] | None


def parts_of(values: Mapping[Label, Any]) -> Iterator[Part]:
    """Yield each object once, at any depth, apart from text and numbers."""
    seen: dict[int, object] = {}
    for label, root in values.items():
        left = [root]
        while left:
            value = left.pop()
            if type(value) in SCALARS or id(value) in seen:
                continue
            seen[id(value)] = value
            contents = _contents_of(value)
            yield Part(label, value, contents)
            if contents and not SCALARS.issuperset(map(type, contents)):
                left += contents


def _contents_of(value: Any) -> list[Any] | None:
    kind = type(value)
    if kind in (list, tuple, dict) and len(value) > _MANY:
        with suppress(ValueError):
            # Later versions of the format also record how many references an object has.
            return [marshal.dumps(value, 2)]
    if kind is defaultdict:
        # Reading a missing key adds it.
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
    before = part.contents or []
    after = _contents_of(part.value) or []
    if len(before) == len(after) and all(map(is_, before, after)):
        return False
    if isinstance(part.value, set):
        return set(before) != set(after)
    return outline(before) != outline(after)


def references_in(parts: Iterable[Part]) -> list[Reference]:
    return [part.value for part in parts if type(part.value) is Reference]


class ChangeWatch:
    """Watches what one call of a step is given, over all the attempts of a pass. Any thread may use it.

    Other branches may change those objects while the step runs, and a replay repeats that. So the watch is paused
    whenever workflow code runs.
    """

    def __init__(self, values: Mapping[Label, Any]) -> None:
        self._values = [values]
        self._lock = threading.Lock()
        self._is_in_attempt = False
        # None while it is not watching.
        self._before: list[Part] | None = None
        self._changed: dict[int, Part] = {}
        # All that the call was given, as of the latest look.
        self.parts: list[Part] = []

    @property
    def changed(self) -> list[Part]:
        return list(self._changed.values())

    def begin(self) -> None:
        """An attempt is about to run."""
        with self._lock:
            if not self._is_in_attempt:
                self._is_in_attempt = True
                self._look()

    def include(self, copies: Mapping[Label, Any]) -> None:
        """Also watch these copies, which the attempt is given in place of the workflow's own objects."""
        with self._lock:
            self._values[1:] = [copies]
            if self._before is not None:
                self._before += parts_of(copies)

    def pause(self) -> None:
        with self._lock:
            self._compare()

    def resume(self) -> None:
        with self._lock:
            if self._is_in_attempt:
                self._look()

    def end(self) -> None:
        with self._lock:
            self._is_in_attempt = False
            self._compare()

    def _look(self) -> None:
        self.parts = [part for values in self._values for part in parts_of(values)]
        self._before = list(self.parts)

    def _compare(self) -> None:
        for part in self._before or ():
            if part.contents is not None and _has_changed(part):
                self._changed.setdefault(id(part.value), part)
        self._before = None
