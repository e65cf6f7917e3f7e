"""Reads signatures and annotations, without failing on an annotation that cannot be evaluated until it is needed."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import WrapperDescriptorType
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    # The default format raises NameError if any annotation names what is only imported for type checkers.
    def written_annotations(owner: Any) -> Mapping[str, Any]:
        return get_annotations(owner, format=Format.FORWARDREF)

    def signature_of(fn: Callable[..., Any]) -> inspect.Signature:
        return inspect.signature(fn, annotation_format=Format.FORWARDREF)

else:

    def written_annotations(owner: Any) -> Mapping[str, Any]:
        return inspect.get_annotations(owner)

    def signature_of(fn: Callable[..., Any]) -> inspect.Signature:
        return inspect.signature(fn)


def declaration(fn: Any, parameter: str) -> tuple[Any, Any]:
    """Return the function behind any partial, method, decorator or callable object, and one of its annotations.

    The annotation of `parameter` is returned as written, or as Any if there is none.
    """
    while not inspect.isclass(fn):
        if isinstance(fn, functools.partial):
            fn = fn.func
        elif inspect.ismethod(fn):
            fn = fn.__func__
        elif hasattr(fn, "__wrapped__"):
            if _overrides(fn, parameter):
                break
            fn = fn.__wrapped__
        elif isinstance(type(fn).__call__, WrapperDescriptorType):
            break
        else:
            fn = type(fn).__call__
    annotation = Any if inspect.isclass(fn) else written_annotations(fn).get(parameter, Any)
    return fn, annotation


def _overrides(wrapper: Any, parameter: str) -> bool:
    """Return whether a decorator chose an annotation other than the one that functools.wraps copies."""
    wrapped = wrapper.__wrapped__
    # A partial or a callable object has no annotations for functools.wraps to copy. The wrapper then keeps its own `->
    # Any`, which must not hide the real annotation.
    if not (inspect.isfunction(wrapped) or inspect.ismethod(wrapped)):
        return False
    own = written_annotations(wrapper)
    return parameter in own and own[parameter] != written_annotations(wrapped).get(parameter, Any)
