"""`manage.py durable export` and `replay`."""

import json
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from typing import Any

from django.core.management.base import CommandError, OutputWrapper

from django_durable import tenancy, tenant_names
from django_durable.definition import registry
from django_durable.engine.outcomes import Outcome
from django_durable.errors import RunNotFoundError, clipped
from django_durable.features.exports import reading, tracing, writing
from django_durable.features.exports.file_format import Record
from django_durable.features.repairs import filter_options
from django_durable.payloads import stored
from django_durable.presentation import skipped_tenants
from django_durable.presentation.terminal import brief, count_runs, escape
from django_durable.runs import run_ids
from django_durable.runs.run_model import Run, RunQuerySet


def add_actions(action: Callable[..., ArgumentParser]) -> None:
    """Add the `export` and `replay` subcommands. `action` creates a subcommand's parser."""
    sub = action("export", "Write runs' histories to standard output, as JSON Lines.")
    sub.add_argument("run_ids", nargs="*", metavar="run_id", help="Or select runs below (all the unfinished ones).")
    filter_options.add_to(sub)
    sub = action("replay", "Replay a run, and print each call. It runs no step.", "run_id")
    add_from(sub)
    sub.add_argument("--pdb", action="store_true", help="Stop in the debugger at the workflow's first line.")


def add_from(sub: ArgumentParser) -> None:
    sub.add_argument("--from", dest="file", metavar="FILE", help="Read this export, or - for standard input.")


def export(stdout: OutputWrapper, stderr: OutputWrapper, options: dict[str, Any]) -> None:
    if not options["run_ids"]:
        skipped_tenants.report(lambda: _selection(options), stderr)
    count = 0
    for line in writing.lines(_selection(options)):
        stdout.write(line)
        count += 1
    if options["verbosity"]:
        # The first and the last line are not runs.
        stderr.write(f"Exported {count_runs(count - 2)}.", style_func=str)


def _selection(options: dict[str, Any]) -> RunQuerySet:
    """Return the runs to export."""
    given = filter_options.given_in(options)
    named = options["run_ids"]
    if named and given:
        raise CommandError("Give either runs' ids, or a selection such as --workflow.")
    if named:
        return Run.objects.filter(pk__in=[Run.objects.only("pk").named(each).pk for each in named])
    return filter_options.select(given) if given else Run.objects.unfinished()


def replay(stdout: OutputWrapper, options: dict[str, Any]) -> None:
    """Print each call as the replay makes it, and then how the replay ended. Fail if the run would be blocked."""
    if options["pdb"] and options["file"] == "-":
        raise CommandError("--pdb needs standard input for its commands. Give --from a file.")
    record = _find(options["run_id"], options["file"])
    run = reading.snapshot_of(record)
    tracing.require_code(run)

    def show(*lines: str) -> None:
        if not options["json"]:
            stdout.write("".join(f"{escape(line)}\n" for line in lines))

    show(f"Run {run.run_id}, of {run.workflow} version {run.version}. Its status is {record['status']}.", "")
    with _debugging(run.workflow, run.version) if options["pdb"] else nullcontext():
        calls, outcome = tracing.trace(run, lambda call: show(*_call_lines(call)))
    status, sentence = _ending(outcome)
    show("", sentence, *outcome.error.splitlines())
    if options["json"]:
        ending = {"outcome": status, "result": outcome.result and stored.loads(outcome.result), "error": outcome.error}
        stdout.write(json.dumps({"id": run.run_id, "calls": list(map(asdict, calls)), **ending}, indent=2))
    if status in ("blocked", "interrupted"):
        raise CommandError("This code cannot replay the run.")


def _debugging(workflow: str, version: int) -> AbstractContextManager[None]:
    # Imported here, since importing pdb takes time and changes how the terminal reads lines.
    from django_durable.features.exports import debugger

    return debugger.stopping_in(registry.workflows[workflow, version])


def _find(run_id: str, file: str | None) -> Record:
    """Return the run from the database, or from the file, which is checked to its end."""
    if file is None:
        found = writing.record_of(run_ids.existing(run_id))
        if found is None:
            raise RunNotFoundError(run_id)
        return found
    matches = {each["id"]: each for each in reading.records(file) if _is_named(each["id"], run_id)}
    if run_id in matches:
        return matches[run_id]
    if not matches:
        raise CommandError(escape(f"There is no run {run_id!r} in {file}. Check the id, or export that run."))
    if len(matches) > 1:
        listed = clipped(", ".join(matches), 400)
        raise CommandError(escape(f"Several tenants have a run {run_id!r} in {file}. Give one of these ids: {listed}"))
    return matches.popitem()[1]


def _is_named(stored_id: str, name: str) -> bool:
    """Return whether the name stands for this id: in the command's tenant, or in any if the command has none."""
    if tenancy.scope().tenant is None:
        return name in (stored_id, tenant_names.local(stored_id))
    return stored_id in tenant_names.spellings(name)


def _call_lines(call: tracing.TracedCall) -> list[str]:
    """Return a line for the call and its place, and one for its outcome."""
    branch = "".join(f"[{clipped(key, 40)}] " for key in call.branch)
    # Most calls are named by an argument, such as a token. A step's function is not among its arguments.
    is_named = call.kind in ("step", "undo") or not (call.arguments or call.name == call.kind)
    name = f" {clipped(call.name, 60)}" if is_named else ""
    made = f"{call.position or '-':>4}  {branch}{call.kind}{name}({', '.join(call.arguments)})  {call.place}"
    if call.position is None:
        outcome = "has not been made yet"
    elif call.status == "completed":
        outcome = brief(call.result, 400) or "completed"
    else:
        outcome = f"{call.status}: {call.error}" if call.error else call.status
    return [made.rstrip(), f"      -> {outcome}"]


def _ending(outcome: Outcome) -> tuple[str, str]:
    """Return a word and a sentence for how the replay ended."""
    if outcome.continuation:
        return "continues as new", "The workflow continues as new."
    if outcome.status == "completed":
        return "completed", f"The workflow returns {brief(stored.loads(outcome.result or ''), 400) or 'null'}."
    endings = {
        None: ("unfinished", "The history ends here."),
        "failed": ("failed", "The workflow fails:"),
        "cancelled": ("cancelled", "The run was stopped here."),
        "blocked": ("blocked", "With this code the run is blocked:"),
    }
    return endings.get(outcome.status, ("interrupted", f"The replay was interrupted: {outcome.note}"))
