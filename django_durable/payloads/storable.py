"""Finds what JSON would lose or change, before pydantic is allowed to convert it silently."""

import dataclasses
import math
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, MappingView, Set
from decimal import Decimal
from enum import Enum
from typing import Any

from django.db.models import Model, QuerySet
from django.db.models.manager import BaseManager
from django.utils.functional import Promise
from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import to_jsonable_python

from django_durable import limits
from django_durable.payloads.digits import LongNumber

TOO_LARGE = f"over {limits.PAYLOAD_BYTES // 2**20} MiB of JSON", "Save it elsewhere and pass a reference."
TOO_DEEP = f"a value nested past {limits.PAYLOAD_DEPTH} levels, or a circular one", "Flatten it."

_REFUSED: list[tuple[Any, str, str]] = [
    ((QuerySet, BaseManager), "a QuerySet", "Use a list of primary keys."),
    ((MappingView, range), "a range or a view of a dict", "Use list(...)."),
    (Set, "a set", "Its order differs between processes; use sorted(...)."),
    (Iterator, "an iterator", "Use list(...)."),
    ((Secret, SecretStr, SecretBytes), "a secret", "Read it inside the step that needs it."),
    (Promise, "a lazy string", "Use str(...)."),
]
_SURROGATE = re.compile("[\ud800-\udfff]")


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
        self.has_long_number = False
        # A lower bound on the JSON's length, so that a huge value is refused without being walked whole.
        self.size = 0
        self._surrogate_key = False
        self._visit(value, 0)
        # pydantic would replace it with U+FFFD.
        if self._surrogate_key and not self.plain:
            raise Unstorable("a key with a lone surrogate, beside values that are not JSON", "Remove that character.")

    def _visit(self, value: Any, depth: int) -> None:
        kind = type(value)
        self.size += len(value) if kind is str or kind is bytes else 1
        if self.size > limits.PAYLOAD_BYTES:
            raise Unstorable(*TOO_LARGE)
        if value is None or kind is str or kind is int or kind is bool:
            return
        if isinstance(value, float | Decimal):
            self.plain &= kind is float or kind is LongNumber
            self.has_long_number |= kind is LongNumber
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
        members = members_of(value)
        if members is None:
            return
        if isinstance(value, Mapping):
            self._visit_keys(value)
        if depth >= limits.PAYLOAD_DEPTH:
            raise Unstorable(*TOO_DEEP)
        for key, member in members:
            try:
                self._visit(member, depth + 1)
            except Unstorable as error:
                if (error.found, error.remedy) not in (TOO_LARGE, TOO_DEEP):
                    error.path = f"[{key!r}]{error.path}"
                raise

    def _visit_keys(self, mapping: Mapping[Any, Any]) -> None:
        others = [key for key in mapping if type(key) is not str or not key.isascii()]
        self._surrogate_key |= any(isinstance(key, str) and _SURROGATE.search(key) for key in others)
        if any(type(key) is not str for key in others):
            self.plain = False
            for key in others:
                self._visit(key, limits.PAYLOAD_DEPTH - 1)
            if not self._surrogate_key and len(to_jsonable_python(dict.fromkeys(mapping), fallback=str)) < len(mapping):
                raise Unstorable("a dict with two keys that are equal as text", "Use keys of one type.")


def members_of(value: Any, *, excluded: bool = False) -> Iterable[tuple[Any, Any]] | None:
    """A container's members by key, index or field. `excluded` adds the fields that a pydantic model leaves out."""
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, BaseModel):
        left_out = () if excluded else [name for name, field in type(value).model_fields.items() if field.exclude]
        return [(name, member) for name, member in BaseModel.__iter__(value) if name not in left_out]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return None
