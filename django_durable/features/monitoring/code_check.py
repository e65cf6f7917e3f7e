"""`durable check`: replays the unfinished runs against the code in this process."""

from collections.abc import Iterable, Iterator

from django_durable import tenancy
from django_durable.definition import registry
from django_durable.engine import execution
from django_durable.engine.passes import Pass
from django_durable.runs import claims
from django_durable.runs.leases import Snapshot


def check(runs: Iterable[Snapshot] | None = None) -> Iterator[tuple[Snapshot, str | None]]:
    """Yield each of `runs`, or else each unfinished run, with the reason why this code cannot continue it, or None."""
    for run in claims.unfinished() if runs is None else runs:
        if not tenancy.is_visible(run.tenant):
            continue
        if (run.workflow, run.version) not in registry.workflows:
            claims.load_missing_workflows([run.workflow], run)
        yield run, _problem(run)


def _problem(run: Snapshot) -> str | None:
    """Replay the run, and return a description of what is wrong, or None."""
    if (run.workflow, run.version) not in registry.workflows:
        return f"There is no code for version {run.version} of this workflow. Keep it until its runs have ended."
    broken_rules: list[str] = []

    def collect_broken_rules(current: Pass) -> None:
        current.broken_rules = broken_rules

    outcome = execution.replay(run, collect_broken_rules)
    if outcome.status == "pending" and not outcome.continuation:
        return f"It could not be replayed: {outcome.note}"
    if outcome.status == "blocked":
        return outcome.error
    if broken_rules:
        return f"It goes on under the rules that it began with, but a new run would be blocked: {broken_rules[0]}"
    return None
