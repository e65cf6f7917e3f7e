"""What a step is given by the workflow, and an outline of its plain data that is the same in every process."""

import dataclasses
import functools
import hashlib
import inspect
import json
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import BuiltinMethodType, CellType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Model
from pydantic import BaseModel

from django_durable import limits
from django_durable.definition.source.code import WorkflowCode
from django_durable.payloads.references import Reference
from django_durable.payloads.storable import fields_of, is_record

SCALARS = frozenset({str, int, float, bool, type(None)})
# A position from 1, or a name.
Label = int | str
# The label of the object whose method the step is.
SELF = "self"


class StepInputs(NamedTuple):
    arguments: dict[Label, Any]
    # The workflow's local variables that the step uses, if it is a lambda or a nested function.
    variables: dict[str, CellType]

    def identifying(self) -> dict[Label, Any]:
        """Return those that say which call this is. A list that the step is a method of, or can see, does not."""
        values = dict(self.arguments)
        if SELF in values and not (_is_immutable(values[SELF]) or is_record(type(values[SELF]))):
            del values[SELF]
        for name, cell in self.variables.items():
            with suppress(ValueError):
                if _is_immutable(cell.cell_contents):
                    values.setdefault(name, cell.cell_contents)
        return values


def inputs_of(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], code: WorkflowCode) -> StepInputs:
    """Look behind partials, decorators and bound methods."""
    owner = {}
    while True:
        if isinstance(fn, functools.partial):
            args = (*fn.args, *args)
            kwargs = {**fn.keywords, **kwargs}
            fn = fn.func
        elif isinstance(fn, MethodType | BuiltinMethodType):
            owner = {} if isinstance(fn.__self__, ModuleType | None) else {SELF: fn.__self__}
            break
        elif inspect.isfunction(fn) and hasattr(fn, "__wrapped__"):
            fn = fn.__wrapped__
        else:
            break
    return StepInputs(labelled(args, {**owner, **kwargs}), code.variables_shared_with(fn))


def labelled(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[Label, Any]:
    return {**dict(enumerate(args, 1)), **dict(sorted(kwargs.items(), key=lambda item: item[0]))}


def _is_immutable(value: Any) -> bool:
    return type(value).__hash__ is not None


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
    """Return text that is equal for equal plain data, in any order of a set or a dict. Others count by type."""
    try:
        return _write(value)
    except (TypeError, ValueError, RecursionError):
        # It has keys that JSON cannot sort, a huge number, or a cycle.
        return _write(_simplified(value, ()))


def _as_json(value: Any) -> Any:
    """Convert one level of what JSON does not know. It goes by `type()`, since isinstance() wakes a lazy object."""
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
    if (fields := public_fields(value)) is not None:
        return [kind.__name__, {name: each for name, each in fields.items() if not _is_own_timestamp(kind, name, each)}]
    return [kind.__name__]


def _is_own_timestamp(kind: type, name: str, value: Any) -> bool:
    """Whether a record may have noted here when it was made, as an agent's messages do. That is no argument."""
    if type(value) is not datetime:
        return False
    if issubclass(kind, BaseModel):
        return name in kind.model_fields and not kind.model_fields[name].is_required()
    field = getattr(kind, "__dataclass_fields__", {}).get(name)
    return field is not None and (field.default, field.default_factory) != (dataclasses.MISSING,) * 2


_write = json.JSONEncoder(default=_as_json, sort_keys=True, separators=(",", ":")).encode


def _simplified(value: Any, within: tuple[int, ...]) -> Any:
    """Return what `_write` is sure to accept. `within` has the ids of the containers around the value."""
    kind = type(value)
    if issubclass(kind, int):
        return hex(value)
    if issubclass(kind, str | float) or value is None:
        return value
    if id(value) in within or len(within) > limits.PAYLOAD_DEPTH:
        return "..."
    within = (*within, id(value))
    if issubclass(kind, dict):
        pairs = [[_simplified(key, within), _simplified(each, within)] for key, each in list(value.items())]
        return sorted(pairs, key=lambda pair: _write(pair[0]))
    members = value if issubclass(kind, list | tuple) else _as_json(value)
    return [_simplified(each, within) for each in members]
