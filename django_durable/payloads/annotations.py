"""From an annotation to its codec. What could never be stored is refused here, before any step runs."""

import collections.abc as abc
import dataclasses
import functools
import inspect
import sys
import typing
from collections.abc import Callable, Hashable
from contextlib import suppress
from enum import Enum
from types import SimpleNamespace, new_class
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

import typing_extensions
from pydantic import BaseModel, PydanticUserError, TypeAdapter

from django_durable.errors import PayloadError, first_line
from django_durable.payloads.codec import UNTYPED, Codec, unstorable
from django_durable.payloads.signatures import declaration, written_annotations
from django_durable.payloads.storable import Unstorable, refusal

_NO_TYPE = (Any, object, NoReturn, typing.Never)


def annotation_of(fn: Callable[..., Any], parameter: str, what: str) -> Any:
    """One annotation of `fn`, resolved. The others may name what is only imported for type checkers."""
    fn, written = declaration(fn, parameter)
    if type(written) is type or written is Any:
        return written
    try:
        if nearby := _local_types(fn):
            return _resolve(written, fn.__module__, nearby)
        return _cached(_resolve, written, fn.__module__)
    except Exception as error:
        shown = written.__forward_arg__ if isinstance(written, typing.ForwardRef) else written
        raise PayloadError(
            f"{what} is annotated {shown!r}, which cannot be resolved: {error}. "
            "Define or import that type at the top of the module, outside `if TYPE_CHECKING`."
        ) from None


def _local_types(fn: Any) -> dict[str, Any]:
    """Names that a postponed annotation may use besides the module's: enclosing functions' classes, and `def f[T]`."""
    inner = inspect.unwrap(fn)
    found = {each.__name__: each for each in getattr(inner, "__type_params__", ())}
    for index, cell in enumerate(getattr(inner, "__closure__", None) or ()):
        with suppress(ValueError):
            if isinstance(cell.cell_contents, type):
                found[inner.__code__.co_freevars[index]] = cell.cell_contents
    return found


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


def _cached(function: Callable[..., Any], annotation: Any, *rest: Hashable) -> Any:
    try:
        hash(annotation)
    except TypeError:
        return function(annotation, *rest)
    # `A | B == B | A`, but they restore differently: without the spelling, whichever a process met first would win.
    return _remembered("" if isinstance(annotation, type) else repr(annotation), function, annotation, *rest)


@functools.lru_cache(maxsize=4096)
def _remembered(spelling: str, function: Callable[..., Any], *arguments: Hashable) -> Any:
    return function(*arguments)


def _resolve(written: Any, module: str, nearby: dict[str, Any] | None = None) -> Any:
    holder = SimpleNamespace(__annotations__={"value": written})
    names = getattr(sys.modules.get(module), "__dict__", {})
    resolved = get_type_hints(holder, names, nearby or {}, include_extras=True)["value"]
    # A plain function that returns a coroutine is awaited, like an async one.
    if get_origin(resolved) in (abc.Awaitable, abc.Coroutine):
        return get_args(resolved)[-1] if get_args(resolved) else Any
    return resolved


def _build(annotation: Any) -> Codec:
    if annotation in _NO_TYPE:
        return UNTYPED
    if isinstance(annotation, dict | list):
        raise TypeError("it is a value, not a type")
    _prepare(annotation, [])
    adapter: TypeAdapter[Any] = TypeAdapter(annotation)
    adapter.rebuild(raise_errors=True)
    return Codec(adapter, _name(annotation))


def _prepare(annotation: Any, seen: list[Any]) -> None:
    origin = get_origin(annotation)
    if origin is Literal or annotation in seen:
        return
    seen.append(annotation)
    arguments = get_args(annotation)[:1] if origin is typing.Annotated else get_args(annotation)
    kind = origin or annotation
    if kind in (abc.Callable, abc.Iterable, type):
        raise Unstorable(f"a value of type {kind.__name__}", "Use data, such as a list or a name.")
    if inspect.isclass(kind):
        if refused := refusal(kind):
            raise refused
        if typing.is_typeddict(kind):
            if sys.version_info < (3, 12):
                _adopt_typed_dict(kind)
        elif arguments and issubclass(kind, abc.Mapping) and not typing_extensions.is_typeddict(kind):
            _check_key(arguments[0])
    for member in (*arguments, *_parts(kind)):
        _prepare(member, seen)


def _parts(kind: Any) -> list[Any]:
    """The annotations of a class's fields, or the one behind an alias."""
    if isinstance(kind, typing.NewType):
        return [kind.__supertype__]
    if type(kind).__name__ == "TypeAliasType":
        return [_resolve(kind.__value__, kind.__module__, {kind.__name__: kind})]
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
    """Of a dataclass's fields alone: a ClassVar or a mixin may name what is only imported for type checkers."""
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
        # A class that is defined in a function and refers to itself.
        return get_type_hints(kind, localns={kind.__name__: kind}, include_extras=True)


def _check_key(key: Any) -> None:
    """JSON's keys are text, from which pydantic restores neither of these."""
    kind = get_origin(key) or key
    if not inspect.isclass(kind):
        return
    if issubclass(kind, Enum) and not issubclass(kind, int | float):
        if not all(isinstance(member.value, str) for member in kind):
            raise Unstorable(f"keys of {kind.__name__}", "Make it an IntEnum, or give its members text values.")
    elif issubclass(kind, tuple):
        raise Unstorable("tuples as keys", "Use a list of pairs, or join each key into text.")


def _adopt_typed_dict(kind: Any) -> None:
    """Before Python 3.12, pydantic reads only typing_extensions' TypedDict, so it is given a twin."""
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
    twin: Any = new_class(kind.__name__, bases, exec_body=lambda names: names.update(body))
    if config := getattr(kind, "__pydantic_config__", None):
        twin.__pydantic_config__ = config
    kind.__get_pydantic_core_schema__ = staticmethod(
        lambda source, handler: handler.generate_schema(twin[get_args(source)] if get_args(source) else twin)
    )


def _name(annotation: Any) -> str:
    return annotation.__name__ if inspect.isclass(annotation) else repr(annotation)
