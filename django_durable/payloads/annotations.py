"""From a function's annotation to its codec."""

import functools
import inspect
import typing
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NoReturn

from django_durable.errors import PayloadError, first_line
from django_durable.payloads.codec import UNTYPED, Codec
from django_durable.payloads.signatures import declaration
from django_durable.payloads.storable import Unstorable
from django_durable.payloads.type_hints import UNKNOWN_TO_PYDANTIC, resolve, schema_for

_NO_TYPE = (Any, object, NoReturn, typing.Never)


def annotation_of(fn: Callable[..., Any], parameter: str, what: str) -> Any:
    """One annotation of `fn`, resolved. The others may name what is only imported for type checkers."""
    fn, written = declaration(fn, parameter)
    if type(written) is type or written is Any:
        return written
    try:
        if nearby := _local_types(fn):
            return resolve(written, fn.__module__, nearby)
        return _cached(resolve, written, fn.__module__)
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
        raise error.in_words(f"{what}, annotated {_name(annotation)},") from None
    except UNKNOWN_TO_PYDANTIC as error:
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


def _build(annotation: Any) -> Codec:
    return UNTYPED if annotation in _NO_TYPE else Codec(schema_for(annotation), _name(annotation))


def _name(annotation: Any) -> str:
    return annotation.__name__ if inspect.isclass(annotation) else repr(annotation)
