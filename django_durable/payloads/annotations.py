"""From an annotation to its codec. What could never be stored is refused here, before any step runs."""

import collections.abc as abc
import dataclasses
import functools
import inspect
import sys
import typing
from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

import typing_extensions
from pydantic import BaseModel, PydanticUserError, TypeAdapter

from django_durable.errors import PayloadError, first_line
from django_durable.payloads.codec import UNTYPED, Codec, unstorable
from django_durable.payloads.storable import Unstorable, refusal

_NO_TYPE = (Any, object, NoReturn, typing.Never)


def annotation_of(fn: Callable[..., Any], parameter: str, what: str) -> Any:
    """One annotation of `fn`, resolved. The others may name what is only imported for type checkers."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    if inspect.isclass(fn):
        return Any
    if not inspect.isroutine(fn) and not hasattr(fn, "__wrapped__"):
        fn = type(fn).__call__
    written = getattr(fn, "__annotations__", {}).get(parameter, Any)
    if type(written) is type or written is Any:
        return written
    try:
        return _cached(_resolve, written, fn.__module__)
    except Exception as error:
        raise PayloadError(
            f"{what} is annotated {written!r}, which cannot be resolved: {error}. "
            "Define or import that type at the top of the module, outside `if TYPE_CHECKING`."
        ) from None


def codec_for(annotation: Any, what: str) -> Codec:
    if annotation is Any:
        return UNTYPED
    try:
        codec: Codec = _cached(_build, annotation)
    except Unstorable as error:
        raise unstorable(f"{what}, annotated {_name(annotation)},", error) from None
    except (PydanticUserError, NameError, TypeError) as error:
        raise PayloadError(
            f"{what} is annotated {_name(annotation)}, which cannot be stored "
            f"({first_line(str(error)).partition('. ')[0]}). Use JSON types, a dataclass or a pydantic model."
        ) from None
    return codec


def _cached(function: Any, annotation: Any, *rest: Hashable) -> Any:
    try:
        hash(annotation)
    except TypeError:
        return function.__wrapped__(annotation, *rest)
    return function(annotation, *rest)


@functools.lru_cache(maxsize=2048)
def _resolve(written: Any, module: str) -> Any:
    holder = SimpleNamespace(__annotations__={"value": written})
    names = getattr(sys.modules.get(module), "__dict__", {})
    resolved = get_type_hints(holder, names, include_extras=True)["value"]
    # A plain function that returns a coroutine is awaited, like an async one.
    if get_origin(resolved) in (abc.Awaitable, abc.Coroutine):
        return get_args(resolved)[-1]
    return resolved


@functools.lru_cache(maxsize=2048)
def _build(annotation: Any) -> Codec:
    if annotation in _NO_TYPE:
        return UNTYPED
    _prepare(annotation, [])
    adapter: TypeAdapter[Any] = TypeAdapter(annotation)
    adapter.rebuild(raise_errors=True)
    return Codec(adapter, _name(annotation))


def _prepare(annotation: Any, seen: list[Any]) -> None:
    origin = get_origin(annotation)
    if origin is Literal or annotation in seen:
        return
    seen.append(annotation)
    members = list(get_args(annotation)[:1] if origin is typing.Annotated else get_args(annotation))
    kind = origin or annotation
    if kind in (abc.Callable, abc.Iterable, type):
        raise Unstorable(f"a value of type {kind.__name__}", "Use data, such as a list or a name.")
    if inspect.isclass(kind):
        if refused := refusal(kind):
            raise refused
        if issubclass(kind, BaseModel):
            members += [field.annotation for field in kind.model_fields.values() if not field.exclude]
        elif dataclasses.is_dataclass(kind) or typing_extensions.is_typeddict(kind):
            hints = get_type_hints(kind).values()
            members += [hint for hint in hints if get_origin(hint) is not typing.ClassVar]
        if sys.version_info < (3, 12) and typing.is_typeddict(kind):
            _adopt_typed_dict(kind)
    for member in members:
        _prepare(member, seen)


def _adopt_typed_dict(kind: Any) -> None:
    """Before Python 3.12, pydantic reads only typing_extensions' TypedDict, so it is given a twin."""
    if "__get_pydantic_core_schema__" in vars(kind):
        return
    build: Any = typing_extensions.TypedDict
    hints = get_type_hints(kind, include_extras=True)
    twin = build(
        kind.__name__,
        {key: hint if key in kind.__required_keys__ else typing.NotRequired[hint] for key, hint in hints.items()},
    )
    kind.__get_pydantic_core_schema__ = staticmethod(lambda source, handler: handler.generate_schema(twin))


def _name(annotation: Any) -> str:
    return annotation.__name__ if inspect.isclass(annotation) else repr(annotation)
