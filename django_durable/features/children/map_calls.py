"""ctx.map(): many children under one checkpoint."""

import json
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from django_durable import bounds, waiting
from django_durable.definition.definitions import Definition
from django_durable.definition.limit import LimitQueue
from django_durable.engine import guard
from django_durable.engine.history import NEW, Entry
from django_durable.engine.passes import Pass
from django_durable.errors import ChildError, ConfigError, PayloadError, clipped
from django_durable.features.branches import groups
from django_durable.features.children import calls, maps
from django_durable.features.children.maps import MapState
from django_durable.payloads import dumps, stored
from django_durable.runs.checkpoint_model import SETTLED


def run_map(
    current: Pass, workflow: Definition, given: Iterable[Any], concurrency: int | None, return_exceptions: bool
) -> list[Any]:
    """Start a child for each input, wait for the children, and return their results in input order."""
    groups.check_concurrency(concurrency)
    if isinstance(given, str | bytes | Set | Mapping) or not isinstance(given, Iterable):
        raise ConfigError(f"ctx.map() needs its inputs in a stable order, not a {type(given).__name__}. Pass a list.")
    inputs = guard.first_of(given, bounds.MAP_INPUTS + 1)
    if len(inputs) > bounds.MAP_INPUTS:
        raise ConfigError(f"ctx.map() takes at most {bounds.MAP_INPUTS:,} inputs. Give each child several.")
    # Among branches, each child's end replays this call. So the inputs are not encoded again once the map has begun.
    recorded = current.peek()
    recorded_total = recorded and recorded.kind == "map" and json.loads(recorded.detail or "{}").get("total")
    has_begun = recorded_total == len(inputs)
    encode = calls.parameters_of(current, workflow).encode_input
    texts = [] if has_begun else [encode(each) for each in inputs]
    queues = calls.limit_queues_for(current, "map", workflow, texts)
    # For the same reason, the inputs of a map that is waiting are checked only once it has ended.
    defers_check = recorded is not None and recorded.status == "waiting"
    entry = current.advance("map", workflow.name, None if defers_check else (inputs,))
    if entry.status not in SETTLED:
        if entry.status == NEW:
            children = list(zip(texts, queues, strict=True))
            _start(current, entry, workflow, children, concurrency or len(texts), bool(return_exceptions))
        while entry.status == "waiting":
            current.mode.pause(entry, MapState(entry.name, json.loads(entry.detail or "")).note)
            _collect(current, entry)
        if defers_check:
            current.check_arguments(entry, (inputs,))
        current.mode.deliver(entry)
    results = _results(current, entry, workflow, inputs)
    # A map that was begun with `return_exceptions` may be replayed by code without it.
    if not return_exceptions:
        for each in results:
            if isinstance(each, ChildError):
                raise each
    return results


@waiting.blocking
def _collect(current: Pass, entry: Entry) -> None:
    with current.transaction(entry) as now:
        update_checkpoint(current, entry, now)


@waiting.blocking
def _start(
    current: Pass,
    entry: Entry,
    workflow: Definition,
    children: Sequence[tuple[str, LimitQueue | None]],
    concurrency: int,
    return_exceptions: bool,
) -> None:
    """Create the children, each from its encoded input and its limit queue, and record that the map has begun."""
    with current.transaction(entry):
        prefix = calls.child_id(current, entry, workflow)
        state = maps.start(current.run, entry.position, workflow, prefix, children, concurrency, return_exceptions)
        entry.detail = dumps(state.progress)
        entry.result = state.result
        current.record(entry, state.status)


def _results(current: Pass, entry: Entry, workflow: Definition, inputs: list[Any]) -> list[Any]:
    """Return the results of a completed map, with a ChildError for each collected failure. Raise if the map failed."""
    progress = json.loads(entry.detail or "")
    if progress["total"] != len(inputs):
        current.stop(current.mismatch(entry, f"maps {len(inputs)} inputs where there were {progress['total']}."))
    if entry.status == "completed":
        return [
            calls.decode_result(current, workflow, result)
            if failure is None
            else _error(failure, workflow, inputs, is_raised=False)
            for failure, result in maps.outcomes_in(progress, entry.result or "")
        ]
    if progress["failure"] is None:
        raise PayloadError(json.loads(entry.error or "")["message"])
    raise current.note_source(_error(progress["failure"], workflow, inputs, is_raised=True), entry)


def _error(report: dict[str, Any], workflow: Definition, inputs: list[Any], *, is_raised: bool) -> ChildError:
    """Build the ChildError for one of a map's children, with the child's index and input."""
    index = maps.index_of(report["run_id"])
    shown = stored.json_of(workflow.parameters.json_only.encode_input(inputs[index]))
    about = f", for input {index} ({clipped(shown, 200)}),"
    return calls.child_error(report, workflow, about, is_raised=is_raised, index=index, input=inputs[index])


def update_checkpoint(current: Pass, entry: Entry, now: int) -> MapState:
    """Collect the children's reports, and record the map's new state. The caller holds the run's row."""
    state = maps.collect(entry.run_id, entry.position, now)
    entry.name = state.name
    entry.detail = dumps(state.progress)
    entry.result = state.result
    entry.error = state.error
    current.record(entry, state.status)
    return state
