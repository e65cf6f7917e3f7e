"""Resolves a function's annotations, and builds and caches the codec for each."""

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

_UNTYPED_ANNOTATIONS = (Any, object, NoReturn, typing.Never)


def annotation_of(fn: Callable[..., Any], parameter: str, what: str) -> Any:
    """Return the resolved annotation of one parameter of `fn`, or of "return". `what` describes it in errors.

    The other annotations are not evaluated, because they may name what is only imported for type checkers.
    """
    fn, written = declaration(fn, parameter)
    if type(written) is type or written is Any:
        return written
    try:
        local_types = _local_types(fn)
        if local_types:
            return resolve(written, fn.__module__, local_types)
        return _cached(resolve, written, fn.__module__)
    except Exception as error:
        shown = written.__forward_arg__ if isinstance(written, typing.ForwardRef) else written
        raise PayloadError(
            f"{what} is annotated {shown!r}, which cannot be resolved: {error}. "
            "Define or import that type at the top of the module, outside `if TYPE_CHECKING`."
        ) from None


def _local_types(fn: Any) -> dict[str, Any]:
    """Return the non-global names that a postponed annotation may use: classes in the closure, and `T` in `f[T]`."""
    inner = inspect.unwrap(fn)
    found = {each.__name__: each for each in getattr(inner, "__type_params__", ())}
    for index, cell in enumerate(getattr(inner, "__closure__", None) or ()):
        with suppress(ValueError):
            if isinstance(cell.cell_contents, type):
                found[inner.__code__.co_freevars[index]] = cell.cell_contents
    return found


def codec_for(annotation: Any, what: str) -> Codec:
    """Return the codec for an annotation. Raise PayloadError if its values could never be stored."""
    if annotation is Any:
        return UNTYPED
    try:
        codec: Codec = _cached(_build_codec, annotation)
    except Unstorable as error:
        raise error.in_words(f"{what}, annotated {_name(annotation)},") from None
    except UNKNOWN_TO_PYDANTIC as error:
        raise PayloadError(
            f"{what} is annotated {_name(annotation)}, which cannot be stored "
            f"({first_line(str(error)).partition('. ')[0]}). Use JSON types, a dataclass or a pydantic model."
        ) from None
    return codec


def _cached(function: Callable[..., Any], annotation: Any, *rest: Hashable) -> Any:
    """Call `function(annotation, *rest)`, and cache the result if the annotation is hashable."""
    try:
        hash(annotation)
    except TypeError:
        return function(annotation, *rest)
    # `A | B == B | A`, but the two decode differently. The spelling is part of the cache key, or else whichever one a
    # process met first would be used for both.
    spelling = "" if isinstance(annotation, type) else repr(annotation)
    return _call_cached(spelling, function, annotation, *rest)


@functools.lru_cache(maxsize=4096)
def _call_cached(spelling: str, function: Callable[..., Any], *arguments: Hashable) -> Any:
    return function(*arguments)


def _build_codec(annotation: Any) -> Codec:
    return UNTYPED if annotation in _UNTYPED_ANNOTATIONS else Codec(schema_for(annotation), _name(annotation))


def _name(annotation: Any) -> str:
    return annotation.__name__ if inspect.isclass(annotation) else repr(annotation)
