"""Builds the schema for a type. Types that could never be stored are refused here, before any step runs."""

import collections.abc as abc
import dataclasses
import functools
import inspect
import sys
import typing
from types import SimpleNamespace, new_class
from typing import Any, Literal, get_args, get_origin, get_type_hints

import typing_extensions
from django.db.models import Model
from pydantic import BaseModel, PydanticUserError

from django_durable.payloads.schemas import Schema
from django_durable.payloads.signatures import written_annotations
from django_durable.payloads.storable import Unstorable, refusal

# What `schema_for` raises, besides Unstorable, for a type that pydantic cannot read.
UNKNOWN_TO_PYDANTIC = (PydanticUserError, NameError, TypeError)


def schema_for(annotation: Any) -> Schema:
    """Return the annotation's schema. Raise Unstorable, or one of UNKNOWN_TO_PYDANTIC, if it cannot have one."""
    if isinstance(annotation, dict | list):
        raise TypeError("it is a value, not a type")
    reached: list[Any] = []
    _prepare(annotation, reached)
    return Schema(annotation, has_models=any(isinstance(each, type(Model)) for each in reached))


@functools.lru_cache(maxsize=4096)
def schema_of_record(kind: type) -> Schema | None:
    """Return the schema of a dataclass or a pydantic model, or None if its annotations give none."""
    try:
        return schema_for(kind)
    except (Unstorable, *UNKNOWN_TO_PYDANTIC):
        return Schema(kind) if issubclass(kind, BaseModel) else None


def resolve(written: Any, module: str, local_names: dict[str, Any] | None = None) -> Any:
    """Evaluate an annotation with the names of its module and `local_names`. An awaitable gives its result type."""
    holder = SimpleNamespace(__annotations__={"value": written})
    names = getattr(sys.modules.get(module), "__dict__", {})
    resolved = get_type_hints(holder, names, local_names or {}, include_extras=True)["value"]
    # A plain function that returns a coroutine is awaited, like an async one.
    if get_origin(resolved) in (abc.Awaitable, abc.Coroutine):
        return get_args(resolved)[-1] if get_args(resolved) else Any
    return resolved


def _prepare(annotation: Any, seen: list[Any]) -> None:
    """Refuse what could never be stored, and add every type that the annotation reaches to `seen`."""
    origin = get_origin(annotation)
    if origin is Literal or annotation in seen:
        return
    seen.append(annotation)
    arguments = get_args(annotation)[:1] if origin is typing.Annotated else get_args(annotation)
    kind = origin or annotation
    if kind in (abc.Callable, abc.Iterable, type):
        raise Unstorable(f"a value of type {kind.__name__}", "Use data, such as a list or a name.")
    if inspect.isclass(kind):
        refused = refusal(kind)
        if refused:
            raise refused
        if typing.is_typeddict(kind) and sys.version_info < (3, 12):
            _backport_typed_dict(kind)
    for member in (*arguments, *_nested_annotations(kind)):
        _prepare(member, seen)


def _nested_annotations(kind: Any) -> list[Any]:
    """Return the annotations of a class's fields, or the type behind an alias or a NewType."""
    if isinstance(kind, typing.NewType):
        return [kind.__supertype__]
    if type(kind).__name__ == "TypeAliasType":
        return [resolve(kind.__value__, kind.__module__, {kind.__name__: kind})]
    if not inspect.isclass(kind):
        return []
    if issubclass(kind, BaseModel):
        return [field.annotation for field in kind.model_fields.values() if not field.exclude]
    if dataclasses.is_dataclass(kind):
        return _field_hints(kind)
    if typing_extensions.is_typeddict(kind) or issubclass(kind, tuple):
        return [hint for hint in _hints(kind).values() if get_origin(hint) is not typing.ClassVar]
    return []


def _field_hints(kind: Any) -> list[Any]:
    """Return the resolved annotations of a dataclass's fields.

    Nothing else is evaluated, because a ClassVar or a mixin may name what is only imported for type checkers.
    """
    hints = []
    for field in dataclasses.fields(kind):
        owner = next((base for base in kind.__mro__ if field.name in written_annotations(base)), kind)
        parameters = {each.__name__: each for each in getattr(owner, "__type_params__", ())}
        module = getattr(sys.modules.get(owner.__module__), "__dict__", {})
        # The module's names come before the class's, or in `date: date = None` the type would be the default.
        names = {**vars(owner), kind.__name__: kind, **module, **parameters}
        holder = type(owner.__name__, (), {"__annotations__": {field.name: field.type}})
        hints.append(get_type_hints(holder, names, {}, include_extras=True)[field.name])
    return hints


def _hints(kind: type) -> dict[str, Any]:
    try:
        return get_type_hints(kind, include_extras=True)
    except NameError:
        # The class may be defined inside a function and refer to itself.
        return get_type_hints(kind, localns={kind.__name__: kind}, include_extras=True)


def _backport_typed_dict(kind: Any) -> None:
    """Make pydantic use an equivalent `typing_extensions.TypedDict` in place of this `typing.TypedDict`.

    Before Python 3.12, pydantic reads only the former.
    """
    if "__get_pydantic_core_schema__" in vars(kind):
        return
    # With postponed annotations, __required_keys__ does not see Required and NotRequired.
    marks = (typing.Required, typing.NotRequired)
    fields = {
        key: hint if key in kind.__required_keys__ or get_origin(hint) in marks else typing.NotRequired[hint]
        for key, hint in _hints(kind).items()
    }
    generic: Any = typing.Generic
    parameters = getattr(kind, "__parameters__", ())
    bases = (typing_extensions.TypedDict, *([generic[parameters]] if parameters else []))
    body = {"__annotations__": fields, "__module__": kind.__module__}
    backport: Any = new_class(kind.__name__, bases, exec_body=lambda names: names.update(body))
    config = getattr(kind, "__pydantic_config__", None)
    if config:
        backport.__pydantic_config__ = config
    kind.__get_pydantic_core_schema__ = staticmethod(
        lambda source, handler: handler.generate_schema(backport[get_args(source)] if get_args(source) else backport)
    )
