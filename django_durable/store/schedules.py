"""Starts the runs of cron workflows."""

from django_durable import instants
from django_durable.db import locking
from django_durable.definition import registry
from django_durable.definition.cron import Cron
from django_durable.definition.definitions import Definition
from django_durable.errors import PayloadError
from django_durable.log import logger
from django_durable.models import Schedule
from django_durable.payloads import Encoded
from django_durable.store import runs


def fire(now: int) -> None:
    """Start each schedule's latest occurrence, unless it has been."""
    for workflow, cron in registry.scheduled():
        try:
            _serve(workflow, cron, now)
        except PayloadError as error:
            logger.error("%s was not started on its schedule: %s", workflow.name, error)


def upcoming(now: int) -> int | None:
    return min((cron.after(now) for _, cron in registry.scheduled()), default=None)


def input_for(workflow: Definition, occurrence: int) -> Encoded:
    """A scheduled workflow that needs an input is given the time of its occurrence."""
    return workflow.encode_input(instants.to_datetime(occurrence) if workflow.needs_input else None)


def _serve(workflow: Definition, cron: Cron, now: int) -> None:
    key = {"workflow": workflow.name, "cron": str(cron)}
    occurrence = cron.latest(now)
    served = Schedule.objects.filter(**key).values_list("served_until", flat=True).first()
    if served is not None and instants.from_datetime(served) >= occurrence:
        return
    with locking.engine_transaction():
        # A new schedule has missed nothing.
        Schedule.objects.bulk_create([Schedule(**key, served_until=now)], ignore_conflicts=True)
        if Schedule.objects.filter(**key, served_until__lt=occurrence).update(served_until=occurrence):
            run_id = f"{workflow.name[:200]}@{instants.to_utc(occurrence):%Y-%m-%dT%H:%M:%SZ}"
            runs.create(workflow, [runs.NewRun(run_id, input_for(workflow, occurrence))])
