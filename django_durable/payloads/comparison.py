"""Compares a value with what came back from its stored text, member by member."""

from collections.abc import Iterator, Mapping
from datetime import datetime, time
from enum import Enum
from typing import Any, NamedTuple

from django.db.models import Model
from pydantic import BaseModel

from django_durable.payloads import zones
from django_durable.payloads.long_numbers import LongNumber
from django_durable.payloads.references import key_of
from django_durable.payloads.storable import is_record, members_of

# The key under which a pydantic model's set of explicitly given fields is compared, as if it were a member.
_FIELDS_SET = "model_fields_set"
_JSON_TYPES = (list, dict, str, int, float, bool)


class Pair(NamedTuple):
    """A part of the original value, and the part at the same place of the restored one."""

    keys: tuple[Any, ...]
    original: Any
    restored: Any

    @property
    def path(self) -> str:
        return "".join(f"[{key!r}]" for key in self.keys)


def difference(original: Any, restored: Any, *, loosely: bool = False) -> Pair | None:
    """Return the first part that has not come back equal and of the same type, or None.

    `loosely` lets a part come back as its base class, and a pydantic model with other fields marked as set.
    """
    return next((each for each in pairs(original, restored) if not _is_same(each, loosely)), None)


def changed_record(original: Any, restored: Any) -> Pair | None:
    """Return the first difference between two dataclasses, pydantic models or enum members at the same place."""
    for keys, left, right in pairs(original, restored):
        if _is_record_or_enum(left) and _is_record_or_enum(right):
            found = difference(left, right)
            if found:
                return found._replace(keys=keys + found.keys)
    return None


def swapped_class(original: Any, restored: Any) -> Pair | None:
    """Return the first record or enum member that has come back as an unrelated class, or None.

    Reading JSON through a union can do this: `Rejected(id=1)` may come back as another class with the same fields.
    """
    for pair in pairs(original, restored):
        _, left, right = pair
        are_related = isinstance(left, type(right)) or isinstance(right, type(left))
        if _is_record_or_enum(left) and _is_record_or_enum(right) and not are_related:
            return pair
    return None


def pairs(original: Any, restored: Any, keys: tuple[Any, ...] = ()) -> Iterator[Pair]:
    """Yield both values, and then the members that both have, at any depth."""
    yield Pair(keys, original, restored)
    left = _members(original)
    if left:
        right = _members(restored)
        for key, member in left.items():
            if key in right:
                yield from pairs(member, right[key], (*keys, key))


def _members(value: Any) -> dict[Any, Any]:
    """Return the members to compare, by key. A record's members include state that is not in its fields."""
    if value is None or type(value) in (str, int, float, bool) or isinstance(value, Enum):
        return {}
    members = dict(members_of(value) or ())
    if isinstance(value, BaseModel):
        members.update(value.__pydantic_private__ or {})
        members[_FIELDS_SET] = " ".join(sorted(value.model_fields_set))
    elif is_record(type(value)):
        # Include attributes that __post_init__ added, which code may have changed since. Skip cached properties.
        others = getattr(value, "__dict__", {}).items()
        members |= {name: each for name, each in others if type(each) in _JSON_TYPES and not hasattr(type(value), name)}
    return members


def _is_record_or_enum(value: Any) -> bool:
    return isinstance(value, Enum) or is_record(type(value))


def _is_same(pair: Pair, loosely: bool) -> bool:
    """Return whether one part came back the same. A container's members are compared in their own pairs."""
    keys, left, right = pair
    if loosely and keys[-1:] == (_FIELDS_SET,):
        return True
    if isinstance(left, Model):
        return isinstance(right, Model) and key_of(left) == key_of(right)
    is_same_type = type(left) is type(right) or (type(left) is LongNumber and type(right) is float)
    if not (is_same_type or (loosely and isinstance(left, type(right)))):
        return False
    if isinstance(left, datetime | time):
        return _wall_time_and_zone(left) == _wall_time_and_zone(right)
    if isinstance(left, Mapping):
        return difference(list(left), list(right), loosely=loosely) is None
    if members_of(left) is not None and not isinstance(left, Enum):
        return _members(left).keys() == _members(right).keys()
    defines_equality = isinstance(left, Enum) or any("__eq__" in vars(kind) for kind in type(left).__mro__[:-1])
    return not defines_equality or bool(left == right)


def _wall_time_and_zone(value: datetime | time) -> tuple[Any, ...]:
    zone = zones.to_note(value.tzinfo) if zones.is_storable(value.tzinfo) else value.tzinfo
    return value.replace(tzinfo=None), value.fold, zone
