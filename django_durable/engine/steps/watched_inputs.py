"""Around an attempt: gives the step the rows of its model instances, and notes the objects that it changes."""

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
        """Unless it `is_checked`, the step may change its inputs."""
        self._pass = current
        self._inputs = inputs
        self.watch = ChangeWatch(labelled((), inputs.variables) | inputs.arguments) if is_checked else None
        self._unsaved: list[str] = []

    @contextmanager
    def loaded(self, call: StepCall) -> Iterator[StepCall]:
        """Yield the call with rows in place of references. Raises the model's DoesNotExist if one is gone."""
        arguments = self._inputs.arguments
        parts = self.watch.parts if self.watch else parts_of(arguments)
        in_arguments = references_in(part for part in parts if part.label in arguments)
        # An async step could not load these on use.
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
        current, stamps = self._pass, self._pass.stamps
        if self.watch is None or stamps is None:
            return
        self.watch.end()
        changed = self.watch.changed
        shared = shared_objects.shared_among([part.value for part in changed], current.workflow.fn, step)
        # Another process would replay the call with its own copy of such an object.
        if left_out := {part.label for part in self.watch.parts if shared_objects.is_changed_by_steps(part.value)}:
            entry.stamp = stamps.stamp(self._inputs.identifying(current.workflow.code), left_out)
        labels = dict.fromkeys(part.label for part in changed if id(part.value) not in shared)
        if words := [*map(self._in_words, labels), *self._unsaved]:
            detail = json.loads(entry.detail or "{}")
            entry.detail = dumps({**detail, "changed": words, "code": current.workflow.code.digest})

    def _in_words(self, label: Label) -> str:
        if label not in self._inputs.arguments:
            return f"the workflow's variable {label!r}"
        return "the object that it is a method of" if label == SELF else f"its argument {label!r}"


def forget_changes(entry: Entry) -> None:
    """Before a call's first attempt in this pass. What earlier passes' attempts changed has gone with those passes."""
    detail = json.loads(entry.detail or "")
    entry.detail = dumps({key: value for key, value in detail.items() if key not in ("changed", "code")})


def stop_if_changed(current: Pass, entry: Entry) -> None:
    """Block the run until a person retries it, with other code or with force."""
    detail = json.loads(entry.detail or "")
    if detail.get("changed") and detail["code"] == current.workflow.code.digest:
        error = mismatches.changed_objects(entry, detail["changed"])
        blocked = outcomes.blocked(current.run, error, heals=False, failed_position=entry.position)
        current.stop(dataclasses.replace(blocked, fails_tests=True))


def _with_rows(value: Any, done: dict[int, Any]) -> Any:
    """Return the value with rows for its references. Only the containers that hold one are copied."""
    if type(value) is Reference:
        return references.row_for(value)
    if id(value) not in done:
        # Within a cycle, the original stays. Its references load their rows when they are used.
        done[id(value)] = value
        done[id(value)] = _copy_with_rows(value, done)
    return done[id(value)]


def _copy_with_rows(value: Any, done: dict[int, Any]) -> Any:
    def replaced(members: Any) -> list[Any] | None:
        old = list(members)
        new = [_with_rows(each, done) for each in old]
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
        keys, members = replaced(value), replaced(value.values())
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
