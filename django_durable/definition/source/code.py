"""A workflow's code: its function and the helpers that it passes `ctx` to."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CellType, CodeType, FunctionType
from typing import Any

from django_durable.definition.source.scan import Scan

_CONSTANT_TYPES = (str, bytes, int, float, bool, type(None))
_REFERENCE_DEPTH = 3


def digest_of_module(name: str | None) -> str:
    """Return a digest of the module's file, or "" if the file cannot be read.

    Call this at import time, because a deploy may replace the file later.
    """
    with suppress(OSError):
        module = sys.modules.get(name or "")
        path = Path(getattr(module, "__file__", None) or "")
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return ""


class WorkflowCode:
    """The result of scanning one workflow: its unsafe calls, a digest of its code, and the variables that it uses."""

    def __init__(self, fn: Callable[..., Any], module_digest: str) -> None:
        scan = Scan(fn)
        # The calls that a replay could not repeat.
        self.findings = scan.findings
        parts = [module_digest, *map(_fingerprint_of, scan.functions)]
        # The digest changes when a deploy changes the workflow's module or a helper.
        self.digest = hashlib.sha256(ascii(parts).encode()).hexdigest()[:8]
        self._global_names = [
            (function.__globals__, name)
            for function in scan.functions
            for code in (function.__code__, *_nested_in(function.__code__))
            for name in code.co_names
        ]
        self._cells = [cell for function in scan.functions for cell in function.__closure__ or ()]
        # For each nested function, the variables that the scanned function around it takes from its own closure.
        self._parent_free_variables = {
            nested: function.__code__.co_freevars
            for function in scan.functions
            for nested in _nested_in(function.__code__)
        }

    def mentions(self, name: str) -> bool:
        """Return whether the code uses an attribute or a module-level variable of this name."""
        return any(used == name for _, used in self._global_names)

    def refers_to(self, kinds: tuple[type, ...]) -> bool:
        """Return whether the code uses an object of one of these types from outside its functions.

        This follows the attributes that the code names, as in `locks.billing`, and context manager functions.
        """
        attributes = {name for _, name in self._global_names}
        values = [names.get(name) for names, name in self._global_names]
        for cell in self._cells:
            with suppress(ValueError):
                values.append(cell.cell_contents)
        for _ in range(_REFERENCE_DEPTH):
            if any(issubclass(type(each), kinds) for each in values):
                return True
            distinct = {id(each): each for each in values if each is not None}
            values = [found for each in distinct.values() for found in _reached_from(each, attributes)]
        return False

    def is_global(self, value: object) -> bool:
        """Return whether the value is held by a module-level variable that the workflow code refers to."""
        return any(names.get(name) is value for names, name in self._global_names)

    def defaults_given_to(self, fn: Any) -> dict[str, Any]:
        """Return the defaults of a function that is defined in this code, as in `lambda order=order: ...`."""
        if type(fn) is not FunctionType or fn.__code__ not in self._parent_free_variables:
            return {}
        positional = fn.__code__.co_varnames[: fn.__code__.co_argcount]
        defaults = zip(reversed(positional), reversed(fn.__defaults__ or ()), strict=False)
        return {**dict(defaults), **(fn.__kwdefaults__ or {})}

    def variables_shared_with(self, fn: Any) -> dict[str, CellType]:
        """Return the workflow code's local variables that `fn` uses, if it is a function defined in that code."""
        if type(fn) is not FunctionType or not fn.__closure__ or fn.__code__ not in self._parent_free_variables:
            return {}
        cells = zip(fn.__code__.co_freevars, fn.__closure__, strict=True)
        return {name: cell for name, cell in cells if name not in self._parent_free_variables[fn.__code__]}


def _reached_from(value: Any, attributes: set[str]) -> list[Any]:
    """Return those of the attributes that the value has, or the module-level objects that a context manager uses."""
    wrapped = inspect.getattr_static(value, "__wrapped__", None)
    if type(wrapped) is FunctionType and inspect.isgeneratorfunction(wrapped):
        return [wrapped.__globals__.get(name) for name in wrapped.__code__.co_names]
    return [inspect.getattr_static(value, name, None) for name in attributes]


def _nested_in(code: CodeType) -> Iterator[CodeType]:
    """Yield the code objects that are defined inside this one, at any depth."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_in(constant)


def _fingerprint_of(function: FunctionType) -> list[Any]:
    """Return the function's bytecode, names and constants, in a form that is the same in every process."""
    code = function.__code__
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [
        [each for each in defaults if type(each) in _CONSTANT_TYPES],
        [
            (each.co_code, each.co_names, list(map(_stable_constant, each.co_consts)))
            for each in (code, *_nested_in(code))
        ],
    ]


def _stable_constant(value: Any) -> Any:
    """Return a constant without what varies between processes: a set's order, or a code object's address."""
    if isinstance(value, frozenset):
        return sorted(map(ascii, value))
    return None if isinstance(value, CodeType) else value
