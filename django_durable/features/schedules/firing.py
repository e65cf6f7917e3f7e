"""Starts the runs of schedules. An occurrence's run is made in the transaction that moves its schedule on."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

from django.db import InterfaceError, InternalError, OperationalError

from django_durable import bounds, db, instants
from django_durable.db import locking
from django_durable.db.dialects import to_json
from django_durable.definition import registry
from django_durable.definition.cron import Cron
from django_durable.definition.definitions import Definition
from django_durable.errors import FAILURES, ConfigError, PayloadError, first_line, message_of, printable
from django_durable.features.schedules import statements, store
from django_durable.features.schedules.models import Schedule, ServedCron
from django_durable.log import logger
from django_durable.names import digest
from django_durable.payloads import Encoded
from django_durable.runs import captures, claims
from django_durable.runs import store as run_store
from django_durable.runs.run_model import Run
from django_durable.runs.store import NewRun

# A timing that cannot be read, such as a zone that this host lacks, is tried again after this long.
_UNREADABLE = 60 * instants.SECOND

Occurrence = tuple[Schedule, int]


def fire(now: int) -> None:
    """Start each schedule's latest occurrence, unless it has been."""
    fire_in_code(now)
    while fire_batch(now):
        pass


def upcoming(now: int) -> int | None:
    return min(filter(None, [upcoming_in_code(now), *_next_of_each(now).values()]), default=None)


def upcoming_in_code(now: int) -> int | None:
    return min((cron.after(now) for _, cron in registry.scheduled()), default=None)


def _next_of_each(after: int) -> dict[str, int]:
    names = claims.known_names()
    return {name: at for name, at in statements.next_of_each(workflow_names=names, schedules_after=after) if at}


def fire_batch(now: int) -> int:
    """Serve some of the run-time schedules that are due and that no one holds. Returns how many."""
    due, count = [name for name, moment in _next_of_each(0).items() if moment <= now], 0
    for name in due:
        # Each has its share, so that one workflow's backlog does not delay another's schedule.
        share = max(bounds.SCHEDULE_BATCH // len(due), 1)
        with locking.engine_transaction():
            rows = list(
                Schedule.objects.due(name, now).with_encoded_input().select_for_update(skip_locked=True)[:share]
            )
            _start(registry.newest(name), [(row, moment) for row in rows if (moment := _advance(row, now))])
            _save(rows)
        count += len(rows)
    return count


def _advance(row: Schedule, now: int) -> int | None:
    """Give the row its next time, and return the occurrence that is due."""
    try:
        occurrence, following = store.timing_of(row).around(now, instants.from_datetime(row.next_at))
    except (ConfigError, StopIteration) as error:
        _fail(row, error)
        row.next_at = now + _UNREADABLE
        return None
    row.next_at = following
    return occurrence


def fire_in_code(now: int) -> bool:
    """False if someone held one of them, which is then still due."""
    served = [_serve(workflow, cron, now) for workflow, cron in registry.scheduled()]
    return all(served)


def _serve(workflow: Definition, cron: Cron, now: int) -> bool:
    """Start the latest occurrence, unless it has been started. The worker that moves ServedCron on does so."""
    key = {"workflow": workflow.name, "cron": str(cron)}
    occurrence = cron.latest(now)
    served = ServedCron.objects.filter(**key).values_list("served_until", flat=True).first()
    if served is not None and instants.from_datetime(served) >= occurrence:
        return True
    with locking.engine_transaction():
        mine = Schedule.objects.filter(pk=store.make_row_for(workflow.name)).with_encoded_input()
        if (row := mine.select_for_update(skip_locked=True).first()) is None:
            return False
        # A new schedule has missed nothing.
        ServedCron.objects.bulk_create([ServedCron(**key, served_until=now)], ignore_conflicts=True)
        won = ServedCron.objects.filter(**key, served_until__lt=occurrence).update(served_until=occurrence)
        if won and not row.paused:
            row.overlap = workflow.overlap
            _start(workflow, [(row, occurrence)])
            _save([row])
    return True


def _start(workflow: Definition, occurrences: Sequence[Occurrence]) -> None:
    going = _unfinished([row.last_run_id for row, _ in occurrences if row.overlap == "skip"])
    by_origin: dict[Any, list[Occurrence]] = defaultdict(list)
    for row, moment in occurrences:
        if row.overlap == "skip" and row.last_run_id in going:
            row.skipped += 1
            logger.info("Schedule %r was skipped: run %r has not ended.", row.name, row.last_run_id)
        else:
            by_origin[row.subject_type, row.subject_id, row.captured].append((row, moment))
    for alike in by_origin.values():
        _create(workflow, alike)


def _create(workflow: Definition, occurrences: Sequence[Occurrence]) -> None:
    """All in one statement or, if one of them is at fault, each by itself."""
    try:
        with db.transaction():
            new = [_new_run(workflow, _run_id(row, at), row, at) for row, at in occurrences]
            made = {each["id"] for each in run_store.create(workflow, new, **_origin(occurrences[0][0]))}
    except (InterfaceError, InternalError, OperationalError):
        # The database's fault, so the occurrence stays due.
        raise
    except FAILURES as error:
        if len(occurrences) == 1:
            return _fail(occurrences[0][0], error)
        for each in occurrences:
            _create(workflow, [each])
        return None
    for (row, _), run in zip(occurrences, new, strict=True):
        if run.run_id in made:
            row.last_run_id, row.skipped, row.error = run.run_id, 0, ""
        else:
            _fail(row, ConfigError(f"Another run has the id {run.run_id!r}. Give the schedule another id."))
    return None


def _origin(row: Schedule) -> dict[str, Any]:
    """What its runs are about, and what middleware gives them. One in code had no caller to capture from."""
    captured = captures.capture_or_postpone() if row.in_code else row.captured
    return {"subject": (row.subject_type, row.subject_id), "captured": captured}


def _fail(row: Schedule, error: BaseException) -> None:
    before, row.error = row.error, printable(first_line(message_of(error))) or type(error).__name__
    if row.error != before:
        logger.error("%r was not started on its schedule: %s", row.name, row.error)


def _save(rows: Sequence[Schedule]) -> None:
    changes = [
        {
            "id": row.pk,
            "next_at": row.next_at,
            "run_id": row.last_run_id or "",
            "skipped": row.skipped,
            "error": row.error,
        }
        for row in rows
    ]
    if changes:
        statements.move_on(rows=to_json(changes))


def _unfinished(run_ids: Sequence[str | None]) -> set[str]:
    return set(Run.objects.filter(pk__in=run_ids).unfinished().values_list("pk", flat=True))


def run_now(schedule: Schedule, key: str) -> tuple[str, bool]:
    """Start a run between occurrences, once for each `key`. Returns its id, and whether it is new."""
    workflow, run_id = registry.newest(schedule.workflow), f"{_stem(schedule)}@manual-{digest(key)[:12]}"
    with db.transaction():
        row = store.lock(schedule)
        if Run.objects.filter(pk=run_id).exists():
            return run_id, False
        if (workflow.overlap if row.in_code else row.overlap) == "skip" and _unfinished([row.last_run_id]):
            raise ConfigError(
                f"Run {row.last_run_id!r} has not ended, and this schedule's runs must not overlap. "
                "Wait for it, or cancel it."
            )
        run_store.create(workflow, [_new_run(workflow, run_id, row, db.now())], **_origin(row))
        Schedule.objects.filter(pk=row.pk).update(last_run_id=run_id, skipped=0, error="")
    return run_id, True


def _new_run(workflow: Definition, run_id: str, row: Schedule, occurrence: int) -> NewRun:
    """A key function is users' code, which must not hold up the claimer. With one, it joins in its first pass."""
    rule = workflow.limit
    line = rule.line("") if rule and rule.key is None else None
    return NewRun(run_id, _input(workflow, row, occurrence), line=line)


def _run_id(row: Schedule, occurrence: int) -> str:
    is_rapid = row.every is not None and row.every < timedelta(seconds=1)
    moment = instants.to_utc(occurrence).replace(tzinfo=None)
    return f"{_stem(row)}@{moment.isoformat(timespec='milliseconds' if is_rapid else 'seconds')}Z"


def _stem(row: Schedule) -> str:
    """Leaves room for the time. Long ids that begin alike must not share their runs."""
    return row.name[:200] if row.in_code or len(row.name) <= 200 else f"{row.name[:190]}~{digest(row.name)}"


def _input(workflow: Definition, row: Any, occurrence: int) -> str:
    """Stored input is not checked here. If it no longer fits, its run says so, and can go on once the code does."""
    if row.in_code:
        return input_for(workflow, occurrence)
    return default_input(workflow, occurrence) if row.encoded_input == "null" else str(row.encoded_input)


def input_for(workflow: Definition, occurrence: int) -> Encoded:
    """A scheduled workflow that needs an input is given the time of its occurrence."""
    return workflow.encode_input(instants.to_datetime(occurrence) if workflow.parameters.needs_input else None)


def default_input(workflow: Definition, occurrence: int) -> Encoded:
    """For a run-time schedule that was given none, where None may be what was meant."""
    with suppress(PayloadError):
        return input_for(workflow, occurrence)
    return workflow.encode_input(None)
