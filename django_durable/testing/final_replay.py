"""Replays a run that has ended, so that a test finds what would otherwise take a crash or a wait to show."""

from django_durable.engine import execution
from django_durable.engine.outcomes import Outcome
from django_durable.errors import ConfigError, clipped, first_line
from django_durable.payloads import stored
from django_durable.runs import claims
from django_durable.runs.leases import Claim


def check(claim: Claim, outcome: Outcome) -> None:
    """Raise ConfigError unless a replay from the start comes to the same outcome."""
    run = claims.snapshot(claim.run.run_id)
    # A receiver of `run_ended` may have deleted or restarted it.
    if run is None or run.generation != claim.run.generation:
        return
    replayed = execution.replay(run)
    if _essence(replayed) != _essence(outcome):
        raise ConfigError(
            f"Run {run.run_id!r} {_in_words(outcome)}, but a replay of it {_in_words(replayed)}\n"
            "A worker may replay it at any point. Read whatever can change in a step."
        )


def _essence(outcome: Outcome) -> tuple[object, ...]:
    """An error counts by its type, since its message may have an object's address."""
    return outcome.status, outcome.result and stored.loads(outcome.result), outcome.error.partition(":")[0]


def _in_words(outcome: Outcome) -> str:
    if outcome.status == "completed":
        return f"returned {clipped(stored.json_of(outcome.result or ''), 200)}"
    if outcome.status == "failed":
        return f"raised {first_line(outcome.error)}"
    return f"is blocked. {outcome.error}" if outcome.status == "blocked" else "goes on to further calls."
