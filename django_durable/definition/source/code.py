"""A workflow's code: its function and the helpers that it passes `ctx` to."""

import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CellType, CodeType, FunctionType
from typing import Any

from django_durable.definition.source.scan import Scan

_CONSTANTS = (str, bytes, int, float, bool, type(None))


def digest_of_module(name: str | None) -> str:
    """Return a digest of the module's file. Take it at import, since a deploy may replace the file later."""
    with suppress(OSError):
        return hashlib.sha256(
            Path(getattr(sys.modules.get(name or ""), "__file__", None) or "").read_bytes()
        ).hexdigest()
    return ""


class WorkflowCode:
    def __init__(self, fn: Callable[..., Any], module_digest: str) -> None:
        scan = Scan(fn)
        # The calls in it that a replay could not repeat.
        self.findings = scan.findings
        parts = [module_digest, *map(_outline_of, scan.functions)]
        # It changes when a deploy changes the workflow's module or a helper.
        self.digest = hashlib.sha256(ascii(parts).encode()).hexdigest()[:8]
        self._global_names = [
            (function.__globals__, name)
            for function in scan.functions
            for code in (function.__code__, *_nested_in(function.__code__))
            for name in code.co_names
        ]
        self._outer_names = {
            nested: function.__code__.co_freevars
            for function in scan.functions
            for nested in _nested_in(function.__code__)
        }

    def is_global(self, value: object) -> bool:
        """Whether the value is that of a module's variable which this code names."""
        return any(names.get(name) is value for names, name in self._global_names)

    def defaults_given_to(self, fn: Any) -> dict[str, Any]:
        """Return the defaults of a function that is defined in this code, as in `lambda order=order: ...`."""
        if type(fn) is not FunctionType or fn.__code__ not in self._outer_names:
            return {}
        positional = fn.__code__.co_varnames[: fn.__code__.co_argcount]
        defaults = zip(reversed(positional), reversed(fn.__defaults__ or ()), strict=False)
        return {**dict(defaults), **(fn.__kwdefaults__ or {})}

    def variables_shared_with(self, fn: Any) -> dict[str, CellType]:
        """Return the workflow code's local variables that `fn` uses, if it is a function defined in that code."""
        if type(fn) is not FunctionType or not fn.__closure__ or fn.__code__ not in self._outer_names:
            return {}
        cells = zip(fn.__code__.co_freevars, fn.__closure__, strict=True)
        return {name: cell for name, cell in cells if name not in self._outer_names[fn.__code__]}


def _nested_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_in(constant)


def _outline_of(function: FunctionType) -> list[Any]:
    """Return what the function does, in a form that is the same in every process."""
    code = function.__code__
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [
        [each for each in defaults if type(each) in _CONSTANTS],
        [(each.co_code, each.co_names, list(map(_constant, each.co_consts))) for each in (code, *_nested_in(code))],
    ]


def _constant(value: Any) -> Any:
    if isinstance(value, frozenset):
        return sorted(map(ascii, value))
    return None if isinstance(value, CodeType) else value
