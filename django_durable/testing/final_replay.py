"""Replays a run that has ended, so that a test finds nondeterminism that would otherwise need a crash or a wait."""

from django_durable.engine import execution
from django_durable.engine.outcomes import Outcome
from django_durable.errors import ConfigError, clipped, first_line
from django_durable.payloads import stored
from django_durable.runs import claims
from django_durable.runs.leases import Claim


def check(claim: Claim, outcome: Outcome) -> None:
    """Raise ConfigError unless a replay from the start comes to the same outcome."""
    run = claims.snapshot(claim.run.run_id)
    # A receiver of `run_ended` may have deleted or restarted the run.
    if run is None or run.generation != claim.run.generation:
        return
    replayed = execution.replay(run)
    if _comparable(replayed) != _comparable(outcome):
        raise ConfigError(
            f"Run {run.run_id!r} {_describe(outcome)}, but a replay of it {_describe(replayed)}\n"
            "A worker may replay it at any point. Read whatever can change in a step."
        )


def _comparable(outcome: Outcome) -> tuple[object, ...]:
    """Return the parts of an outcome that a replay must reproduce.

    Errors are compared by type alone, since a message may contain an object's memory address.
    """
    return outcome.status, outcome.result and stored.loads(outcome.result), outcome.error.partition(":")[0]


def _describe(outcome: Outcome) -> str:
    """Describe the outcome as a phrase that follows the run's name in the error message."""
    if outcome.status == "completed":
        return f"returned {clipped(stored.json_of(outcome.result or ''), 200)}"
    if outcome.status == "failed":
        return f"raised {first_line(outcome.error)}"
    return f"is blocked. {outcome.error}" if outcome.status == "blocked" else "goes on to further calls."
