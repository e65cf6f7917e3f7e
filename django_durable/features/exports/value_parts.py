"""Takes an argument apart for a page. It never calls users' `__repr__`, or evaluates a lazy object."""

import dataclasses
from collections import deque
from collections.abc import Collection, Mapping
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from types import ModuleType, SimpleNamespace
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from django.db.models import Model, QuerySet

from django_durable.payloads.references import Reference

# The types whose repr() shows the value and nothing else. A subclass comes before its base.
_NUMBERS = (bool, int, float, complex, Decimal, Fraction, range)
_TIMES = (datetime, date, time, timedelta, timezone, ZoneInfo)
_PLAIN: tuple[Any, ...] = (*_NUMBERS, *_TIMES, UUID, PurePath, type(None))
_COLLECTIONS = (list, tuple, set, frozenset, deque)


def is_a(value: Any, *classes: type) -> bool:
    """Do the same as `isinstance`, without asking the value for its `__class__`, which evaluates a lazy object."""
    return issubclass(type(value), classes)


def _plain_type(value: Any) -> Any:
    return next((each for each in _PLAIN if is_a(value, each)), None)


def text_in(value: Any) -> str | None:
    """Return the text of a string or of bytes, or else None."""
    if is_a(value, bytes, bytearray):
        return str(value, errors="replace")
    return str.__str__(value) if is_a(value, str) else None


def spellings_of(value: Any) -> list[str]:
    """Return the ways in which a string, a number, a date or the like is written within text."""
    text = text_in(value)
    if text is not None:
        return [text]
    plain = _plain_type(value)
    if plain in (None, bool, type(None)):
        return []
    # The str() of an int or a float calls the `__repr__` of its subclass.
    spellings = [plain.__repr__(value) if plain.__str__ is object.__str__ else plain.__str__(value)]
    if plain is datetime:
        spellings.append(datetime.isoformat(value))
    if plain is UUID:
        spellings.append(value.hex)
    return spellings


def summary_of(value: Any) -> str:
    """Return how to show a value that is not text, and has no fields or members."""
    name = type(value).__name__
    if is_a(value, QuerySet):
        return f"<QuerySet of {value.model._meta.label}>"
    if is_a(value, Model, Reference):
        return f"<{value._meta.label} {value.pk}>"
    if is_a(value, Enum):
        return f"{name}.{value._name_}"
    plain = _plain_type(value)
    return plain.__repr__(value) if plain else f"<{name}>"


def members_of(value: Any) -> Collection[Any] | None:
    """Return the members of a list, a tuple, a set or a deque, or else None."""
    base: Any = next((each for each in _COLLECTIONS if is_a(value, each)), None)
    return list(base.__iter__(value)) if base else None


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """Return the named parts of a mapping or a record, or else None. Fields that its repr() omits are left out."""
    kind = type(value)
    if is_a(value, Mapping):
        return dict(value.items())
    if is_a(value, SimpleNamespace):
        return dict(vars(value))
    if is_a(value, tuple) and hasattr(kind, "_fields"):
        return dict(zip(kind._fields, value, strict=True))
    if dataclasses.is_dataclass(kind):
        names = [each.name for each in dataclasses.fields(kind) if each.repr]
    elif hasattr(kind, "__attrs_attrs__"):
        names = [each.name for each in kind.__attrs_attrs__ if each.repr is True]
    elif hasattr(kind, "__pydantic_validator__") and hasattr(kind, "model_fields"):
        names = [name for name, each in kind.model_fields.items() if each.repr]
    else:
        return None
    return {name: getattr(value, name, None) for name in names}


def attributes_of(value: Any) -> Mapping[str, Any]:
    """Return the attributes of an ordinary object. A class, a module and this package's own objects have none."""
    if is_a(value, type, ModuleType, Enum) or type(value).__module__.startswith("django_durable."):
        return {}
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}
