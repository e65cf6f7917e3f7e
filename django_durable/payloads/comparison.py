"""Compares a value with what came back from its JSON, member by member."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

from pydantic import BaseModel

from django_durable.payloads.storable import members_of


def is_same(one: Any, other: Any) -> bool:
    """Equality, also for classes that define none."""
    for left, right in _pairs(one, other):
        comparable = isinstance(left, Enum) or any("__eq__" in vars(kind) for kind in type(left).__mro__[:-1])
        if _keys(left) != _keys(right) or (comparable and members_of(left) is None and left != right):
            return False
    return True


def swapped_classes(value: Any, restored: Any) -> tuple[type, type] | None:
    """JSON does not say which member of a union it came from, so `Rejected(id=1)` can return as `Approved(id=1)`."""
    for left, right in _pairs(value, restored):
        related = isinstance(left, type(right)) or isinstance(right, type(left))
        if not related and _is_users_type(left) and _is_users_type(right):
            return type(left), type(right)
    return None


def lost_field(value: Any, restored: Any) -> str | None:
    """A dataclass's field that __init__ does not take is written to the JSON, but never read from it."""
    for left, right in _pairs(value, restored):
        for field in fields(left) if is_dataclass(left) and type(left) is type(right) else ():
            if not field.init and not is_same(getattr(left, field.name, None), getattr(right, field.name, None)):
                return f"{type(left).__name__}.{field.name}"
    return None


def _is_users_type(value: Any) -> bool:
    return isinstance(value, BaseModel | Enum) or is_dataclass(value)


def _keys(value: Any) -> list[Any]:
    return [key for key, _ in members_of(value, excluded=True) or ()]


def _pairs(one: Any, other: Any) -> Iterator[tuple[Any, Any]]:
    yield one, other
    if left := members_of(one, excluded=True):
        right = dict(members_of(other, excluded=True) or ())
        for key, member in left:
            if key in right:
                yield from _pairs(member, right[key])
