"""Starts the runs of schedules. An occurrence's run is created in the transaction that advances its schedule."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

from django.core.exceptions import ObjectDoesNotExist
from django.db import InterfaceError, InternalError, OperationalError
from django.db.models import F, Max, Q

from django_durable import bounds, db, instants, tenancy
from django_durable.db import columns, locking
from django_durable.db.encryption import UnreadableValueError
from django_durable.definition import registry
from django_durable.definition.cron import Cron
from django_durable.definition.definitions import Definition
from django_durable.errors import (
    FAILURES,
    ConfigError,
    DurableError,
    PayloadError,
    first_line,
    message_of,
    printable,
    type_and_message,
)
from django_durable.features.schedules import missed, statements, store
from django_durable.features.schedules.models import Schedule, ServedCron
from django_durable.log import logger
from django_durable.names import digest
from django_durable.payloads import Encoded
from django_durable.runs import captures, claims
from django_durable.runs import store as run_store
from django_durable.runs.run_model import Run
from django_durable.runs.store import NewRun
from django_durable.runs.subjects import SubjectKey

# A timing that cannot be read, such as a zone that this host lacks, is tried again after this long.
_UNREADABLE_RETRY_DELAY = 60 * instants.SECOND

# A schedule, and a time at which it fires.
Occurrence = tuple[Schedule, int]


def fire(now: int) -> None:
    """Start what is due of each schedule."""
    fire_in_code(now)
    while fire_batch(now):
        pass


def upcoming(now: int) -> int | None:
    """Return when a schedule of either kind next fires after `now`, or None."""
    return min(filter(None, [upcoming_in_code(now), *_next_of_each(now).values()]), default=None)


def upcoming_in_code(now: int) -> int | None:
    """Return when a `@workflow(cron=)` next fires after `now`, or None."""
    return min((cron.after(now) for _, cron in registry.scheduled()), default=None)


def _next_of_each(after: int) -> dict[str, int]:
    """Return, for each known workflow, the first time after `after` at which a run-time schedule fires."""
    names = claims.known_names()
    return {name: at for name, at in statements.next_of_each(workflow_names=names, schedules_after=after) if at}


def fire_batch(now: int) -> int:
    """Fire a batch of the run-time schedules that are due and not locked. Return how many were handled."""
    due = [name for name, moment in _next_of_each(0).items() if moment <= now]
    count = 0
    for name in due:
        # Each workflow gets a share of the batch, so that one workflow's backlog does not delay another's schedule.
        share = max(bounds.SCHEDULE_BATCH // len(due), 1)
        with locking.engine_transaction():
            workflow = registry.newest(name)
            due_rows = Schedule.unscoped.due(name, now).with_encoded_input()
            if _takes_time(workflow, now):
                must_wait = Q(missed.is_catching_up(F("next_at")), overlap="skip", encoded_input="null")
                due_rows = due_rows.exclude(must_wait)
            rows = list(due_rows.select_for_update(skip_locked=True)[:share])
            occurrences = [(row, moment) for row in rows if (moment := _advance(workflow, row, now))]
            _start(workflow, occurrences, now)
            _save(rows)
        count += len(rows)
    return count


def _takes_time(workflow: Definition, now: int) -> bool:
    """Return whether the workflow gets the occurrence's time from a schedule that has no input."""
    with suppress(DurableError):
        return workflow.parameters.needs_input and bool(input_for(workflow, now))
    return False


def _advance(workflow: Definition, row: Any, now: int) -> int | None:
    """Set the row's next time, without saving it. Return the due occurrence, or None if the row is unreadable."""
    try:
        columns.readable(row.encoded_input)
        columns.readable(row.captured)
        timing = store.timing_of(row)
        due = instants.from_datetime(row.next_at)
        occurrence, following = timing.around(now, due)
        if occurrence > due and row.encoded_input == "null" and _takes_time(workflow, now):
            occurrence = missed.oldest(row.name, timing, due, occurrence)
            following = timing.first(occurrence)
    except (ConfigError, StopIteration, UnreadableValueError) as error:
        _record_error(row, error)
        row.next_at = now + _UNREADABLE_RETRY_DELAY
        return None
    row.next_at = following
    return occurrence


def fire_in_code(now: int) -> bool:
    """Fire each `@workflow(cron=)` that is due. Return False if one was locked, and so is still due."""
    served = [_fire_cron(workflow, cron, now) for workflow, cron in registry.scheduled()]
    return all(served)


def _fire_cron(workflow: Definition, cron: Cron, now: int) -> bool:
    """Start the workflow's due occurrences. Return False if one has to wait, for a lock or for the run before it."""
    key = {"workflow": workflow.name, "cron": str(cron)}
    latest = cron.latest(now)
    while not ServedCron.objects.filter(**key, served_until__gte=latest).exists():
        if not _fire_next(workflow, cron, latest, now):
            return False
    return True


def _fire_next(workflow: Definition, cron: Cron, latest: int, now: int) -> bool:
    """Start one occurrence, unless another worker just has. Return False if it has to wait."""
    key = {"workflow": workflow.name, "cron": str(cron)}
    with locking.engine_transaction():
        schedule_rows = Schedule.unscoped.filter(pk=store.make_row_for(workflow.name)).with_encoded_input()
        row = schedule_rows.select_for_update(skip_locked=True).first()
        if row is None:
            return False
        # A new schedule counts as served until now, so it does not start an occurrence from before it existed.
        ServedCron.objects.bulk_create([ServedCron(**key, served_until=now)], ignore_conflicts=True)
        occurrence = latest
        if workflow.parameters.needs_input and not row.paused:
            # Nothing was missed while the workflow had another expression.
            served = ServedCron.objects.filter(workflow=workflow.name).aggregate(until=Max("served_until"))["until"]
            occurrence = missed.oldest(row.name, cron, instants.from_datetime(served) + 1, latest)
            if workflow.overlap == "skip" and schedule_rows.filter(missed.is_catching_up(occurrence)).exists():
                return False
        advanced = ServedCron.objects.filter(**key, served_until__lt=occurrence).update(served_until=occurrence)
        if advanced and not row.paused:
            row.overlap = workflow.overlap
            _start(workflow, [(row, occurrence)], now)
            _save([row])
    return True


def _start(workflow: Definition, occurrences: Sequence[Occurrence], now: int) -> None:
    """Create the runs of these occurrences, except where `overlap="skip"` and the last run has not ended.

    The rows are changed in memory, and the caller saves them.
    """
    unfinished = _unfinished([row.last_run_id for row, _ in occurrences if row.overlap == "skip"])
    gone = _tenants_that_are_gone([row for row, _ in occurrences])
    by_run_options: dict[Any, list[Occurrence]] = defaultdict(list)
    for row, moment in occurrences:
        if row.tenant in gone:
            _record_error(row, gone[row.tenant])
        elif row.overlap == "skip" and row.last_run_id in unfinished:
            row.skipped += 1
            logger.info("Schedule %r was skipped: run %r has not ended.", row.name, row.last_run_id)
        else:
            # Occurrences that come while the missed ones are made up for are not missed themselves.
            if row.missed_until is None or instants.from_datetime(row.missed_until) <= moment:
                row.missed_until = instants.to_datetime(now)
            by_run_options[
                row.tenant, row.subject_type, row.subject_id, row.subject_db, row.other_subjects, row.captured
            ].append((row, moment))
    for group in by_run_options.values():
        _create(workflow, group)


def _tenants_that_are_gone(rows: Sequence[Schedule]) -> dict[str | None, ConfigError]:
    """Return the schedules' tenants that cannot be activated, each with the error to show.

    Activating is user code, which must not hold up the claimer. So it is tried only where something has gone wrong.
    """
    owned = [row for row in rows if row.tenant is not None]
    if not owned or tenancy.get() is None:
        return {}
    blocked = Run.unscoped.filter(pk__in=[row.last_run_id for row in owned], status="blocked")
    suspects = {*blocked.values_list("tenant", flat=True), *(row.tenant for row in owned if row.error)}
    gone = {}
    for tenant in suspects:
        try:
            with db.transaction(), tenancy.activated(tenant):
                pass
        except (ObjectDoesNotExist, LookupError, ConfigError) as error:
            gone[tenant] = ConfigError(
                f"Activating tenant {tenant!r} raised {type_and_message(error)} "
                "If the tenant has been deleted, use `manage.py durable forget-tenant`."
            )
        except FAILURES:
            # An outage says nothing about the tenant. The run starts, and waits for the outage to end.
            continue
    return gone


def _create(workflow: Definition, occurrences: Sequence[Occurrence]) -> None:
    """Create the runs of occurrences that have the same tenant, subject and captured context, in one statement.

    If an occurrence makes that fail, create each run separately, and record the error on the schedule at fault.
    """
    try:
        with db.transaction():
            new = [_new_run(workflow, _run_id(row, at), row, at) for row, at in occurrences]
            created = {each["id"] for each in run_store.create(workflow, new, **_run_options(occurrences[0][0]))}
    except (InterfaceError, InternalError, OperationalError):
        # A database failure rolls the transaction back, so the occurrence stays due.
        raise
    except FAILURES as error:
        if len(occurrences) == 1:
            return _record_error(occurrences[0][0], error)
        for each in occurrences:
            _create(workflow, [each])
        return None
    for (row, _), run in zip(occurrences, new, strict=True):
        if run.run_id in created:
            row.last_run_id = run.run_id
            row.skipped = 0
            row.error = ""
        else:
            _record_error(row, ConfigError(f"Another run has the id {run.run_id!r}. Give the schedule another id."))
    return None


def _run_options(row: Schedule) -> dict[str, Any]:
    """Return the tenant, the subject and the middleware's captured context for a schedule's runs.

    A schedule in code had no call of `schedule()` to capture from, so its context is captured now, or postponed.
    """
    captured = captures.capture_or_postpone() if row.in_code else row.captured
    subject = {name: getattr(row, name) for name in (*SubjectKey._fields, "other_subjects")}
    return {"tenant": row.tenant, "subject": subject, "captured": captured}


def _record_error(row: Schedule, error: BaseException) -> None:
    """Set the row's error, without saving it, and log the error if it is new."""
    before = row.error
    row.error = printable(first_line(message_of(error))) or type(error).__name__
    if row.error != before:
        logger.error("%r was not started on its schedule: %s", row.name, row.error)


def _save(rows: Sequence[Schedule]) -> None:
    """Store what firing has changed in all the rows, in one statement."""
    changes = [
        {
            "id": row.pk,
            "next_at": row.next_at,
            "run_id": row.last_run_id or "",
            "skipped": row.skipped,
            "missed_until": row.missed_until and instants.from_datetime(row.missed_until),
            "error": row.error,
        }
        for row in rows
    ]
    if changes:
        statements.advance(rows=changes)


def _unfinished(run_ids: Sequence[str | None]) -> set[str]:
    return set(Run.unscoped.filter(pk__in=run_ids).unfinished().values_list("pk", flat=True))


def run_now(schedule: Schedule, key: str) -> tuple[str, bool]:
    """Start a run between occurrences, once for each `key`. Return the run's id, and whether it is new."""
    workflow = registry.newest(schedule.workflow)
    run_id = f"{_run_id_prefix(schedule)}@manual-{digest(key)[:12]}"
    with db.transaction():
        row = store.lock(schedule)
        if Run.unscoped.filter(pk=run_id).exists():
            return run_id, False
        overlap = workflow.overlap if row.in_code else row.overlap
        if overlap == "skip" and _unfinished([row.last_run_id]):
            raise ConfigError(
                f"Run {row.last_run_id!r} has not ended, and this schedule's runs must not overlap. "
                "Wait for it, or cancel it."
            )
        run_store.create(workflow, [_new_run(workflow, run_id, row, db.now())], **_run_options(row))
        Schedule.unscoped.filter(pk=row.pk).update(last_run_id=run_id, skipped=0, error="")
    return run_id, True


def _new_run(workflow: Definition, run_id: str, row: Schedule, occurrence: int) -> NewRun:
    """Describe the run to create for an occurrence.

    If the workflow's limit has a key function, the run joins the limit's queue in its first pass instead of now. A key
    function is user code, which must not hold up the claimer.
    """
    limit = workflow.limit
    limit_queue = limit.queue("", row.tenant) if limit and limit.key is None else None
    return NewRun(run_id, _input(workflow, row, occurrence), limit_queue=limit_queue)


def _run_id(row: Schedule, occurrence: int) -> str:
    """Return the id of an occurrence's run: the schedule's name and the time in UTC."""
    is_subsecond = row.every is not None and row.every < timedelta(seconds=1)
    moment = instants.to_utc(occurrence).replace(tzinfo=None)
    return f"{_run_id_prefix(row)}@{moment.isoformat(timespec='milliseconds' if is_subsecond else 'seconds')}Z"


def _run_id_prefix(row: Schedule) -> str:
    """Return the schedule's name, shortened to leave room for the time in a run id.

    A long run-time id ends in a digest, so that two ids which begin alike do not share their runs.
    """
    name = row.name if row.in_code else row.pk
    return name[:200] if row.in_code or len(name) <= 200 else f"{name[:190]}~{digest(name)}"


def _input(workflow: Definition, row: Any, occurrence: int) -> str:
    """Return the encoded input for an occurrence's run.

    Stored input is not checked here. If it no longer fits the workflow, the run reports that, and can continue once the
    code accepts it.
    """
    if row.in_code:
        return input_for(workflow, occurrence)
    text: str = columns.readable(row.encoded_input)
    return default_input(workflow, occurrence) if text == "null" else text


def input_for(workflow: Definition, occurrence: int) -> Encoded:
    """Return the time of the occurrence as the encoded input if the workflow needs an input, and otherwise None."""
    return workflow.encode_input(instants.to_datetime(occurrence) if workflow.parameters.needs_input else None)


def default_input(workflow: Definition, occurrence: int) -> Encoded:
    """Return the input for a run-time schedule that was given none.

    This is `input_for`, unless the workflow does not accept a time. Then None may be the input that was meant.
    """
    with suppress(PayloadError):
        return input_for(workflow, occurrence)
    try:
        return workflow.encode_input(None)
    except PayloadError as error:
        raise PayloadError(
            f'Workflow "{workflow.name}" needs an input, and the schedule gives none. Give it one, or annotate the '
            "parameter as a datetime to get the time of each occurrence."
        ) from error
