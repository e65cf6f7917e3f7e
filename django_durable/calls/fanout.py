"""ctx.map(): many children under one checkpoint."""

import json
from collections.abc import Iterable, Mapping, Set
from typing import Any

from django_durable import limits
from django_durable.calls import branches, children, limited
from django_durable.definition.definitions import Definition
from django_durable.errors import ChildError, ConfigError, PayloadError, clipped
from django_durable.models.checkpoint import SETTLED
from django_durable.payloads import dumps, stored
from django_durable.replay import guard
from django_durable.replay.fanouts import collect
from django_durable.replay.history import NEW, Entry
from django_durable.replay.passes import Pass
from django_durable.store import fanouts


def run_map(
    current: Pass, workflow: Definition, given: Iterable[Any], concurrency: int | None, return_exceptions: bool
) -> list[Any]:
    branches.check_concurrency(concurrency)
    if isinstance(given, str | bytes | Set | Mapping) or not isinstance(given, Iterable):
        raise ConfigError(f"ctx.map() needs its inputs in a stable order, not a {type(given).__name__}. Pass a list.")
    inputs = guard.first_of(given, limits.MAP_INPUTS + 1)
    if len(inputs) > limits.MAP_INPUTS:
        raise ConfigError(f"ctx.map() takes at most {limits.MAP_INPUTS:,} inputs. Give each child several.")
    # Among branches each child's end replays this call, which must not cost as much as all the inputs every time.
    begun = (known := current.peek()) and known.kind == "map" and json.loads(known.detail or "{}").get("total")
    texts = [] if begun == len(inputs) else list(map(children.parameters_of(current, workflow).encode_input, inputs))
    lines = limited.lines_for_children(current, "map", workflow, texts)
    is_waiting = known is not None and known.status == "waiting"
    entry = current.advance("map", workflow.name, None if is_waiting else (inputs,))
    was_open = entry.status not in SETTLED
    if entry.status == NEW:
        with current.transaction(entry):
            prefix = children.child_id(current, entry, workflow)
            members, width = list(zip(texts, lines, strict=True)), concurrency or len(texts)
            fanout = fanouts.start(
                current.run, entry.position, workflow, prefix, members, width, bool(return_exceptions)
            )
            entry.detail, entry.result = dumps(fanout.progress), fanout.result
            current.record(entry, fanout.status)
    if was_open:
        while entry.status == "waiting":
            current.pace.pause(entry, fanouts.Fanout(entry.name, json.loads(entry.detail or "")).note)
            with current.transaction(entry) as now:
                collect(current, entry, now)
        if is_waiting:
            current.check_arguments(entry, (inputs,))
        current.pace.see(entry)
    results = _results(current, entry, workflow, inputs)
    # A map that was begun with the option may be replayed by code without it.
    for each in () if return_exceptions else results:
        if isinstance(each, ChildError):
            raise each
    return results


def _results(current: Pass, entry: Entry, workflow: Definition, inputs: list[Any]) -> list[Any]:
    progress = json.loads(entry.detail or "")
    if progress["total"] != len(inputs):
        current.stop(current.mismatch(entry, f"maps {len(inputs)} inputs where there were {progress['total']}."))
    if entry.status == "completed":
        return [
            children.restore(current, workflow, result)
            if failure is None
            else _error(failure, workflow, inputs, is_raised=False)
            for failure, result in fanouts.outcomes_in(progress, entry.result or "")
        ]
    if progress["failure"] is None:
        raise PayloadError(json.loads(entry.error or "")["message"])
    raise current.blame(_error(progress["failure"], workflow, inputs, is_raised=True), entry)


def _error(report: dict[str, Any], workflow: Definition, inputs: list[Any], *, is_raised: bool) -> ChildError:
    index = int(report["run_id"].rpartition("-")[2])
    shown = stored.json_of(workflow.parameters.json_only.encode_input(inputs[index]))
    about = f", for input {index} ({clipped(shown, 200)}),"
    return children.child_error(report, workflow, about, is_raised=is_raised, index=index, input=inputs[index])
