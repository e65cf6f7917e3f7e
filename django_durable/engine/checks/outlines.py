"""Turns plain data into an outline: canonical text that is equal for equal data, in every process."""

import dataclasses
import hashlib
import json
from collections import deque
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any
from uuid import UUID

from django.db.models import Model
from pydantic import BaseModel

from django_durable import bounds
from django_durable.payloads.references import Reference
from django_durable.payloads.storable import fields_of, is_record

SCALARS = frozenset({str, int, float, bool, type(None)})


def public_fields(value: Any) -> dict[str, Any] | None:
    """Return the fields of a dataclass, a pydantic model or a namespace, or None for anything else."""
    if type(value) is SimpleNamespace:
        fields = vars(value)
    elif is_record(type(value)) and not issubclass(type(value), Enum):
        fields = fields_of(value)
    else:
        return None
    return {name: member for name, member in list(fields.items()) if not name.startswith("_")}


def outline(value: Any) -> str:
    """Return the value's outline. Sets and dicts are sorted. An object that is not plain data gives only its type."""
    try:
        return _write(value)
    except (TypeError, ValueError, RecursionError):
        # The value has keys that JSON cannot sort, a huge number, or a cycle.
        return _write(_simplified(value, ()))


def _as_json(value: Any) -> Any:
    """Convert one level of a value that JSON does not know. Use `type()`, since isinstance() loads a lazy object."""
    kind = type(value)
    if issubclass(kind, Enum):
        return [kind.__name__, value.name]
    if issubclass(kind, Decimal | date | time | timedelta | UUID | PurePath | complex | range):
        return [kind.__name__, str(value)]
    if issubclass(kind, bytes | bytearray):
        return ["bytes", hashlib.sha256(value).hexdigest()]
    if issubclass(kind, set | frozenset):
        return ["set", sorted(map(outline, value))]
    if issubclass(kind, deque):
        return list(value)
    if kind is Reference or issubclass(kind, Model):
        return [value._meta.label, None if value._state.adding else value.pk]
    fields = public_fields(value)
    if fields is not None:
        return [kind.__name__, {name: each for name, each in fields.items() if not _is_left_out(kind, name, each)}]
    return [kind.__name__]


def _is_left_out(kind: type, name: str, value: Any) -> bool:
    """Return whether to omit a record's field: an optional one that has its default, is empty, or is a datetime.

    This lets a deploy add an optional field. A datetime may be the time when the record was made, as in an agent's
    messages, which must have the same outline on every pass.
    """
    if issubclass(kind, BaseModel) and name in kind.model_fields:
        declared = kind.model_fields[name]
        is_optional = not declared.is_required()
        default = declared.default
    elif field := getattr(kind, "__dataclass_fields__", {}).get(name):
        is_optional = field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING
        default = field.default
    else:
        return False
    is_default = type(value) is type(default) and outline(value) == outline(default)
    is_empty = type(value) in (list, dict) and not value
    return is_optional and (is_default or is_empty or type(value) is datetime)


_write = json.JSONEncoder(default=_as_json, sort_keys=True, separators=(",", ":")).encode


def _simplified(value: Any, within: tuple[int, ...]) -> Any:
    """Return a form of the value that `_write` is sure to accept. `within` has the ids of the enclosing containers."""
    kind = type(value)
    if issubclass(kind, int):
        return hex(value)
    if issubclass(kind, str | float) or value is None:
        return value
    if id(value) in within or len(within) > bounds.PAYLOAD_DEPTH:
        return "..."
    within = (*within, id(value))
    if issubclass(kind, dict):
        pairs = [[_simplified(key, within), _simplified(each, within)] for key, each in list(value.items())]
        return sorted(pairs, key=lambda pair: _write(pair[0]))
    members = value if issubclass(kind, list | tuple) else _as_json(value)
    return [_simplified(each, within) for each in members]
