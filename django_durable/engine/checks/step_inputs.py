"""Finds a step's inputs: its arguments, and the workflow's objects that it can reach as a method or a closure."""

import functools
import inspect
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import BuiltinMethodType, CellType, MethodType, ModuleType
from typing import Any, NamedTuple

from django_durable.definition.source.code import WorkflowCode
from django_durable.payloads.storable import is_record

# An argument's position, from 1, or its name.
Label = int | str
# The label of the object whose method the step is.
SELF = "self"


class StepInputs(NamedTuple):
    """The workflow's objects that one call of a step can reach."""

    arguments: dict[Label, Any]
    # The workflow's local variables that the step uses, if it is a lambda or a nested function.
    variables: dict[str, CellType]

    def identifying(self, code: WorkflowCode) -> dict[Label, Any]:
        """Return the inputs that identify the call, for its stamp."""
        values = dict(self.arguments)
        for name, cell in self.variables.items():
            with suppress(ValueError):
                values.setdefault(name, cell.cell_contents)
        # A collection whose method is the step does not identify the call, as in `ctx.step(sent.append, address)`.
        if issubclass(type(values.get(SELF)), list | dict | set | deque):
            del values[SELF]
        # A module-level dataclass is a client or a configuration, and not data of this call.
        return {label: each for label, each in values.items() if not (is_record(type(each)) and code.is_global(each))}


def inputs_of(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], code: WorkflowCode) -> StepInputs:
    """Return the inputs of `fn(*args, **kwargs)`, with those that partials, methods and lambdas carry."""
    carried: dict[str, Any] = {}
    while True:
        if isinstance(fn, functools.partial):
            args = (*fn.args, *args)
            kwargs = {**fn.keywords, **kwargs}
            fn = fn.func
        elif inspect.isfunction(fn) and hasattr(fn, "__wrapped__"):
            fn = fn.__wrapped__
        else:
            break
    if isinstance(fn, MethodType | BuiltinMethodType) and not isinstance(fn.__self__, ModuleType | None):
        carried[SELF] = fn.__self__
    return StepInputs(labelled(args, carried | code.defaults_given_to(fn) | kwargs), code.variables_shared_with(fn))


def labelled(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[Label, Any]:
    """Return the arguments by label: positions from 1, and then names in sorted order."""
    return {**dict(enumerate(args, 1)), **dict(sorted(kwargs.items(), key=lambda item: item[0]))}
