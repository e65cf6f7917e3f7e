"""Builds a workflow from a chain of named entries. The result runs on the same engine as any other workflow."""

import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import tzinfo
from typing import Any, Self

from django_durable.definition.definitions import Definition
from django_durable.definition.limit import Limit
from django_durable.definition.timing import Overlap
from django_durable.definition.workflows import Workflow
from django_durable.durations import Duration, fixed_duration, parse_duration
from django_durable.engine import guard, waits
from django_durable.engine.context import CoreContext, pass_of
from django_durable.engine.steps import calls as engine_calls
from django_durable.errors import ConfigError, SignalTimeoutError
from django_durable.names import check_name, check_token

# The default of `on_timeout`: let SignalTimeoutError propagate.
_FAIL: Any = object()


@dataclass
class State:
    """What each entry is given: the input, the previous output, and every output by name."""

    input: Any
    run_id: str
    prev: Any = None
    steps: dict[str, Any] = field(default_factory=dict)


Entries = dict[str, Callable[[CoreContext, State], Any]]


class _Chain(Definition):
    """The definition of a built workflow, whose function calls the entries in turn."""

    def __init__(self, name: str, input: Any, **options: Any) -> None:
        self.entries: Entries = {}
        self._input = input
        super().__init__(self._run, name=check_name(name, "workflow name"), **options)

    def annotation(self, parameter: str, what: str) -> Any:
        return Any if parameter == "return" or self._input is None else self._input

    def _run(self, ctx: CoreContext, input: Any) -> Any:
        state = State(input, ctx.run_id)
        for name, entry in self.entries.items():
            # Each entry gets its own copy: a step does not run on replay, so its changes must not be kept.
            state.prev = entry(ctx, copy.deepcopy(state))
            state.steps[name] = state.prev
        return state.prev


class WorkflowBuilder(Workflow[Any]):
    """A workflow to which entries are added. Each method returns the builder, so that calls can be chained."""

    def __init__(self, chain: _Chain) -> None:
        super().__init__(chain)
        self._entries = chain.entries

    def step(self, name: str, fn: Callable[[State], Any]) -> Self:
        """Add an entry that calls `fn(state)` as a step. Its output is the step's result."""
        if not callable(fn):
            raise ConfigError(f"Entry {name!r} needs a function of the state, such as `lambda s: s.prev`.")

        def entry(ctx: CoreContext, state: State) -> Any:
            # The argument checks are not needed: the entry's name identifies the call, and its state is a copy.
            plan = engine_calls.plan_for(fn)._replace(name=name, is_checked=False)
            return engine_calls.run_step(pass_of(ctx), "step", plan, fn, (state,), {})

        return self._add(name, entry)

    def sleep(self, name: str, duration: Duration | Callable[[State], Duration]) -> Self:
        """Add an entry that sleeps. Its output is the previous entry's output."""
        if not callable(duration):
            parse_duration(duration)

        def entry(ctx: CoreContext, state: State) -> Any:
            ctx.sleep(_value(duration, state), name=name)
            return state.prev

        return self._add(name, entry)

    def wait_for_signal(
        self,
        name: str,
        token: str | Callable[[State], str],
        *,
        timeout: Duration | Callable[[State], Duration | None] | None = None,
        schema: Any = None,
        on_timeout: Any = _FAIL,
    ) -> Self:
        """Add an entry that waits for a signal. Its output is the payload, or `on_timeout` if the wait times out."""
        if not callable(token):
            check_token(token)
        if timeout is not None and not callable(timeout):
            fixed_duration(timeout)

        def entry(ctx: CoreContext, state: State) -> Any:
            try:
                return waits.wait_for_signal(pass_of(ctx), _value(token, state), _value(timeout, state), schema, name)
            except SignalTimeoutError:
                if on_timeout is _FAIL:
                    raise
                # Copy a constant, so that a step which changes it does not change it for other runs.
                return _value(on_timeout, state) if callable(on_timeout) else copy.deepcopy(on_timeout)

        return self._add(name, entry)

    def _add(self, name: str, entry: Callable[[CoreContext, State], Any]) -> Self:
        """Append an entry. Raise ConfigError if its name is taken."""
        if self._entries.setdefault(check_name(name, "entry name"), entry) is not entry:
            raise ConfigError(f"Workflow {self.name!r} has two entries named {name!r}. Rename one.")
        return self


@guard.runs_workflow_code
def _value(given: Any, state: State) -> Any:
    """Resolve an option that is either a constant or a function of the state."""
    return given(state) if callable(given) else given


def create_workflow(
    name: str,
    *,
    input: Any = None,
    version: int = 1,
    queue: str = "default",
    cron: str | None = None,
    timezone: str | tzinfo | None = None,
    priority: int = 0,
    limit: Limit | None = None,
    overlap: Overlap = "allow",
    deadline: Duration | None = None,
    keep: Duration | None = None,
    keep_failed: Duration | None = None,
) -> WorkflowBuilder:
    """Register a workflow, to be filled with `.step()`, `.sleep()` and `.wait_for_signal()`."""
    chain = _Chain(
        name,
        input,
        version=version,
        queue=queue,
        cron=cron,
        timezone=timezone,
        priority=priority,
        limit=limit,
        overlap=overlap,
        deadline=deadline,
        keep=keep,
        keep_failed=keep_failed,
    )
    # Record the caller's module, which the error about a duplicate workflow name points to.
    chain.module = sys._getframe(1).f_globals.get("__name__", __name__)
    return WorkflowBuilder(chain)
