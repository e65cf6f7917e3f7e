"""Finds what JSON would lose or change, before pydantic is allowed to convert it silently."""

import dataclasses
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set
from decimal import Decimal
from enum import Enum
from typing import Any

from django.db.models import Model, QuerySet
from django.db.models.manager import BaseManager
from django.utils.functional import Promise
from pydantic import BaseModel, Secret, SecretBytes, SecretStr

from django_durable import limits

TOO_LARGE = f"over {limits.PAYLOAD_BYTES // 2**20} MiB of JSON", "Save it elsewhere and pass a reference."
TOO_DEEP = f"a value nested past {limits.PAYLOAD_DEPTH} levels, or a circular one", "Flatten it."

_REFUSED: list[tuple[Any, str, str]] = [
    ((QuerySet, BaseManager), "a QuerySet", "Use a list of primary keys."),
    (Set, "a set", "Its order differs between processes; use sorted(...)."),
    (Iterator, "an iterator", "Use list(...)."),
    ((Secret, SecretStr, SecretBytes), "a secret", "Read it inside the step that needs it."),
    (Promise, "a lazy string", "Use str(...)."),
]


class Unstorable(Exception):
    def __init__(self, found: str, remedy: str) -> None:
        self.found = found
        self.remedy = remedy
        self.path = ""


def refusal(kind: type) -> Unstorable | None:
    if issubclass(kind, Model):
        return Unstorable(f"a {kind._meta.label} instance", "Use its primary key.")
    return next((Unstorable(*words) for kinds, *words in _REFUSED if issubclass(kind, kinds)), None)


class Survey:
    """One walk over a value. `plain` says that the standard json module can write it unaided."""

    def __init__(self, value: Any) -> None:
        self.plain = True
        # A lower bound on the JSON's length, so that a huge value is refused without being walked whole.
        self.size = 0
        self._visit(value, 0)

    def _visit(self, value: Any, depth: int) -> None:
        kind = type(value)
        self.size += len(value) if kind is str else 1
        if self.size > limits.PAYLOAD_BYTES:
            raise Unstorable(*TOO_LARGE)
        if value is None or kind is str or kind is int or kind is bool:
            return
        if isinstance(value, float | Decimal):
            self.plain &= kind is float
            if not (value.is_finite() if isinstance(value, Decimal) else math.isfinite(value)):
                raise Unstorable(f"{value} (NaN or infinity)", "Use None instead.")
            return
        if kind is not dict and kind is not list and kind is not tuple:
            self.plain = False
            if refused := refusal(value.__class__):
                raise refused
            if isinstance(value, Enum):
                self._visit(value.value, depth)
                return
        members = self._members(value)
        if members is None:
            return
        if depth >= limits.PAYLOAD_DEPTH:
            raise Unstorable(*TOO_DEEP)
        for key, member in members:
            try:
                self._visit(member, depth + 1)
            except Unstorable as error:
                if (error.found, error.remedy) not in (TOO_LARGE, TOO_DEEP):
                    error.path = f"[{key!r}]{error.path}"
                raise

    def _members(self, value: Any) -> Iterable[tuple[Any, Any]] | None:
        if isinstance(value, list | tuple | deque):
            return enumerate(value)
        if isinstance(value, Mapping):
            if any(type(key) is not str for key in value):
                self.plain = False
                for key in value:
                    self._visit(key, limits.PAYLOAD_DEPTH - 1)
                if len({str(key) for key in value}) < len(value):
                    raise Unstorable("a dict with two keys that are equal as text", "Use keys of one type.")
            return value.items()
        if isinstance(value, BaseModel):
            fields = type(value).model_fields
            return [(name, member) for name, member in value if not (name in fields and fields[name].exclude)]
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
        return None
