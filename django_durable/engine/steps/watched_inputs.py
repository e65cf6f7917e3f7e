"""Loads the rows of the model instances that a step is given, and records which of its inputs the step changes."""

import copy
import dataclasses
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import MethodType
from typing import Any

from django_durable.engine import mismatches, outcomes
from django_durable.engine.checks import shared_objects
from django_durable.engine.checks.changes import ChangeWatch, parts_of, references_in
from django_durable.engine.checks.outlines import public_fields
from django_durable.engine.checks.step_inputs import SELF, Label, StepInputs, labelled
from django_durable.engine.history import Entry
from django_durable.engine.passes import Pass
from django_durable.engine.runner import StepCall
from django_durable.payloads import dumps, references
from django_durable.payloads.references import Reference


class WatchedInputs:
    """The inputs of one call of a step, if they are more than text and numbers."""

    def __init__(self, current: Pass, inputs: StepInputs, *, is_checked: bool) -> None:
        """Without `is_checked`, the step is allowed to change its inputs."""
        self._pass = current
        self._inputs = inputs
        self.watch = ChangeWatch(labelled((), inputs.variables) | inputs.arguments) if is_checked else None
        self._unsaved: list[str] = []

    @contextmanager
    def loaded(self, call: StepCall) -> Iterator[StepCall]:
        """Yield the call with rows in place of references. Raise the model's DoesNotExist if a row is gone."""
        arguments = self._inputs.arguments
        parts = self.watch.parts if self.watch else parts_of(arguments)
        in_arguments = references_in(part for part in parts if part.label in arguments)
        # Load the references in closure variables now too, since an async step could not load them on first use.
        in_variables = references_in(parts_of(self._variables_that_are_references()))
        with references.rows_loaded([*in_arguments, *in_variables]) as rows:
            if in_arguments:
                call = StepCall(call.name, *_with_rows((call.fn, call.args, call.kwargs), {}))
                if self.watch:
                    self.watch.include(labelled(call.args, call.kwargs))
            yield call
            self._unsaved = rows.unsaved_fields() if self.watch else []

    def _variables_that_are_references(self) -> dict[Label, Reference]:
        found: dict[Label, Reference] = {}
        for name, cell in self._inputs.variables.items():
            with suppress(ValueError):
                if type(cell.cell_contents) is Reference:
                    found[name] = cell.cell_contents
        return found

    def note_changes(self, entry: Entry, step: Callable[..., Any]) -> None:
        """At the end of an attempt, write into its checkpoint what the call has changed."""
        current = self._pass
        stamps = current.stamps
        if self.watch is None or stamps is None:
            return
        self.watch.end()
        changed = self.watch.changed
        shared = shared_objects.shared_among([part.value for part in changed], current.workflow.fn, step)
        # Leave changed shared objects out of the stamp, since another process would replay with its own copies.
        left_out = {part.label for part in self.watch.parts if shared_objects.is_changed_by_steps(part.value)}
        if left_out:
            entry.stamp = stamps.stamp(self._inputs.identifying(current.workflow.code), left_out)
        labels = dict.fromkeys(part.label for part in changed if id(part.value) not in shared)
        descriptions = [*map(self._describe, labels), *self._unsaved]
        if descriptions:
            detail = json.loads(entry.detail or "{}")
            entry.detail = dumps({**detail, "changed": descriptions, "code": current.workflow.code.digest})

    def _describe(self, label: Label) -> str:
        """Describe an input for the error message."""
        if label not in self._inputs.arguments:
            return f"the workflow's variable {label!r}"
        return "the object that it is a method of" if label == SELF else f"its argument {label!r}"


def forget_changes(entry: Entry) -> None:
    """Clear the changes that earlier passes recorded, before a call's first attempt in this pass.

    The objects that those passes' attempts changed no longer exist.
    """
    detail = json.loads(entry.detail or "")
    entry.detail = dumps({key: value for key, value in detail.items() if key not in ("changed", "code")})


def stop_if_changed(current: Pass, entry: Entry) -> None:
    """Block the run if the step changed its inputs, until a person retries the run with other code or with force."""
    detail = json.loads(entry.detail or "")
    if detail.get("changed") and detail["code"] == current.workflow.code.digest:
        error = mismatches.changed_objects(entry, detail["changed"])
        blocked = outcomes.blocked(current.run, error, heals=False, failed_position=entry.position)
        current.stop(dataclasses.replace(blocked, fails_tests=True))


def _with_rows(value: Any, memo: dict[int, Any]) -> Any:
    """Return the value with rows for its references. Only the containers that hold one are copied."""
    if type(value) is Reference:
        return references.row_for(value)
    if id(value) not in memo:
        # Within a cycle, the original stays. Its references load their rows when they are used.
        memo[id(value)] = value
        memo[id(value)] = _copy_with_rows(value, memo)
    return memo[id(value)]


def _copy_with_rows(value: Any, memo: dict[int, Any]) -> Any:
    """Return a copy of one container with rows for its references, or the container itself if it holds none."""

    def replaced(members: Any) -> list[Any] | None:
        """Return the members with rows for their references, or None if no member changes."""
        old = list(members)
        new = [_with_rows(each, memo) for each in old]
        return None if all(left is right for left, right in zip(old, new, strict=True)) else new

    kind = type(value)
    is_users_method = kind is MethodType and value.__func__ not in vars(Reference).values()
    if is_users_method and (parts := replaced([value.__self__])):
        return MethodType(value.__func__, parts[0])
    if kind is partial and (parts := replaced([value.func, value.args, value.keywords])):
        return partial(parts[0], *parts[1], **parts[2])
    if kind in (list, tuple, set, frozenset) and (parts := replaced(value)):
        return kind(parts)
    if issubclass(kind, tuple) and hasattr(kind, "_make") and (parts := replaced(value)):
        return kind._make(parts)
    if issubclass(kind, dict):
        keys = replaced(value)
        members = replaced(value.values())
        if keys or members:
            copied = copy.copy(value)
            copied.clear()
            for key, member in zip(keys or value, members or value.values(), strict=True):
                copied[key] = member
            return copied
    elif (fields := public_fields(value)) and (parts := replaced(fields.values())):
        copied = copy.copy(value)
        for name, member in zip(fields, parts, strict=True):
            object.__setattr__(copied, name, member)
        return copied
    return value
