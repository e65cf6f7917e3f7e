"""When a run's steps ran: their attempts, the longest step, and the steps in flight."""

from typing import Any, NamedTuple

from django.db.models import BigIntegerField, ExpressionWrapper, F, Q

from django_durable import instants
from django_durable.admin.time_axis import Span
from django_durable.engine.steps.attempt_log import KEPT_ATTEMPTS
from django_durable.errors import printable
from django_durable.presentation.run_summaries import has_lost_its_worker
from django_durable.presentation.waits import STEP_KINDS
from django_durable.runs.checkpoint_model import Checkpoint, branches_of
from django_durable.runs.run_model import Run
from django_durable.worker.models import Worker

# Of the steps that have also waited, this many that lasted longest are candidates for the longest step.
_CANDIDATES = 500


class PastAttempt(NamedTuple):
    number: int
    span: Span
    # "" if the attempt succeeded.
    error: str


class StepTimes(NamedTuple):
    """How long all of a step's attempts ran, in microseconds, and the latest of them."""

    ran: int
    attempts: list[PastAttempt]


class StepInFlight(NamedTuple):
    name: str
    # The labels of its branches.
    keys: list[str]
    path: str
    worker: str
    span: Span


def lifetime(checkpoint: Checkpoint, now: int) -> Span:
    """Return the time from a checkpoint's start to its end, or to `now` if it is open."""
    start = instants.from_datetime(checkpoint.created_at)
    end = instants.from_datetime(checkpoint.ended_at) if checkpoint.ended_at else now
    return Span(start, max(start, end))


def times_of(checkpoint: Checkpoint, now: int) -> StepTimes | None:
    """Return when a step ran. Return None for another kind of call, and if that was not recorded."""
    if checkpoint.kind not in STEP_KINDS:
        return None
    failures = checkpoint.error or {}
    whole = lifetime(checkpoint, now)
    attempts = []
    for each in failures.get("attempts", ()):
        # A pass only estimates the time, and may be a little ahead.
        end = min(each["ended_at"], whole.end)
        attempts.append(PastAttempt(each["number"], Span(end - each["took"], end), each["error"]))
    ran = failures.get("ran", 0)
    if checkpoint.status == "completed":
        took = (checkpoint.detail or {}).get("ran", None if failures else whole.end - whole.start)
        if took is None:
            return None
        number = attempts[-1].number + 1 if attempts else max(checkpoint.attempts, 1)
        attempts.append(PastAttempt(number, Span(whole.end - took, whole.end), ""))
        ran += took
    return StepTimes(ran, attempts[-KEPT_ATTEMPTS:]) if attempts else None


def longest_step(run: Run, now: int) -> tuple[Checkpoint, int] | None:
    """Return the ended step that ran longest, and for how many microseconds."""
    lasted = ExpressionWrapper(F("ended_at") - F("created_at"), output_field=BigIntegerField())
    steps = Checkpoint.objects.filter(run=run.pk, kind__in=STEP_KINDS, status__in=["completed", "failed"])
    steps = steps.defer("result").order_by(lasted.desc(), "position")
    never_waited = Q(error__isnull=True, detail__isnull=True)
    candidates = [*steps.filter(never_waited)[:1], *steps.exclude(never_waited)[:_CANDIDATES]]
    timed = [(each, times_of(each, now)) for each in candidates]
    return max(((each, times.ran) for each, times in timed if times), key=lambda pair: pair[1], default=None)


def in_flight(run: Run, now: int) -> list[StepInFlight]:
    """Return the steps that workers say they are running for this run, oldest first."""
    if run.status != "running" or run.claimed_at is None or has_lost_its_worker(run, now):
        return []
    # A worker that has lost the run may still list it.
    claimed_at = instants.from_datetime(run.claimed_at)
    steps = [
        _in_flight(attempt, worker, now)
        for worker in Worker.objects.live(now)
        for listed in worker.running
        if listed["id"] == run.pk
        for attempt in listed.get("attempts", ())
        if attempt["began_at"] >= claimed_at
    ]
    # A worker's row is up to a second old.
    ended = Checkpoint.objects.filter(run=run.pk, ended_at__gte=claimed_at)
    paths = [each.path for each in steps]
    positions = [each for each in paths if each.isdecimal()]
    ended = ended.filter(Q(path__in=paths) | Q(path=None, position__in=positions))
    ended_paths = {path or str(position) for position, path in ended.values_list("position", "path")}
    return sorted((each for each in steps if each.path not in ended_paths), key=lambda each: each.span)


def _in_flight(attempt: dict[str, Any], worker: Worker, now: int) -> StepInFlight:
    keys = [printable(label) for _path, label in branches_of(attempt["path"])]
    span = Span(min(attempt["began_at"], now), now)
    return StepInFlight(attempt["step"], keys, attempt["path"], str(worker), span)
