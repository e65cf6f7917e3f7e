"""Making, changing and deleting schedules. Each change holds the schedule's row, and no other."""

from typing import Any

from django.db.models import Model, Q

from django_durable import db, instants
from django_durable.definition import registry
from django_durable.definition.timing import Timing
from django_durable.errors import ConfigError
from django_durable.features.schedules.models import Schedule, ServedCron
from django_durable.names import ENGINE_PREFIX, digest
from django_durable.payloads import Encoded, stored


def timing_of(schedule: Schedule) -> Timing:
    return Timing(schedule.cron, schedule.every, schedule.timezone)


def put(id: str, input: Encoded, timing: Timing, paused: bool, **others: Any) -> Schedule:
    """Create or replace one. It keeps its next time unless its timing changes, or it is paused or resumed."""
    wanted = {**timing._asdict(), "paused": paused, **others}
    rows = Schedule.objects.filter(pk=id).with_encoded_input()
    # Repeating what is there takes no lock, and so waits for no one.
    row = rows.filter(Q(encoded_input=str(input)), **wanted).first()
    if row is None:
        with db.transaction():
            while (row := rows.select_for_update().first()) is None:
                fresh = Schedule(id=id, **wanted, next_at=_first(timing, paused))
                Schedule.objects.bulk_create([fresh], ignore_conflicts=True)
            next_at = row.next_at if (timing_of(row), row.paused) == (timing, paused) else _first(timing, paused)
            rows.update(input=input, next_at=next_at, error="", **wanted)
            row = rows.get()
            db.notify()
    row.input = stored.loads(input)
    return row


def remove(id: str) -> bool:
    return bool(Schedule.objects.made_at_run_time().filter(pk=id).delete()[0])


def forget(subject: Model) -> int:
    """Delete the schedules about an object. Once it has returned, none of them starts another run."""
    return Schedule.objects.for_subject(subject).delete()[0]


def set_paused(schedule: Schedule, paused: bool) -> bool:
    """False if it already was. What falls within a pause is never started."""
    with db.transaction():
        row = lock(schedule)
        if row.paused == paused:
            return False
        row.paused, row.next_at = paused, None if row.in_code else _first(timing_of(row), paused)
        row.save(update_fields=["paused", "next_at"])
        if row.in_code and not paused:
            now = db.now()
            ServedCron.objects.filter(workflow=row.workflow, served_until__lt=now).update(served_until=now)
        db.notify()
    return True


def retime(schedule: Schedule, timing: Timing) -> bool:
    """Of one that was made at run time. False if it had that timing."""
    with db.transaction():
        row = lock(schedule)
        if timing_of(row) == timing:
            return False
        Schedule.objects.filter(pk=row.pk).update(**timing._asdict(), next_at=_first(timing, row.paused), error="")
        db.notify()
    return True


def _first(timing: Timing, paused: bool) -> int | None:
    return None if paused else timing.first(db.now())


def lock(schedule: Schedule) -> Schedule:
    if schedule.in_code:
        make_row_for(schedule.workflow)
    row = Schedule.objects.filter(pk=schedule.pk).with_encoded_input().select_for_update().first()
    if row is None:
        raise ConfigError(f"The schedule {schedule.name!r} has been removed.")
    return row


def make_row_for(workflow: str) -> str:
    """Give a schedule in code its row, if it has none. Returns the row's id."""
    row = _blank(workflow)
    # The insert alone would wait for a transaction that has written to the row.
    if not Schedule.objects.filter(pk=row.pk).exists():
        Schedule.objects.bulk_create([row], ignore_conflicts=True)
    return row.pk


def _blank(workflow: str) -> Schedule:
    return Schedule(id=f"{ENGINE_PREFIX}{digest(workflow)}", in_code=True, workflow=workflow)


def in_code() -> list[Schedule]:
    """The schedules in this process's code, with their timing filled in. For reading: they are not to be saved."""
    now, declared = db.now(), [(_blank(workflow.name), workflow, cron) for workflow, cron in registry.scheduled()]
    stored = Schedule.objects.in_bulk([blank.pk for blank, _, _ in declared])
    rows = []
    for blank, workflow, cron in declared:
        rows.append(row := stored.get(blank.pk, blank))
        row.cron, row.timezone, row.overlap = cron.expression, str(cron.zone), workflow.overlap
        row.next_at = None if row.paused else instants.to_datetime(cron.after(now))
    return rows
