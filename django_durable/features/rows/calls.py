"""Waiting until a row matches. A signal or a timer only makes the run look; the row decides."""

import json
from typing import Any

from django.core.exceptions import FieldError, ValidationError
from django.db import Error, router
from django.db.models import Exists, Model, Q

from django_durable import bounds, log
from django_durable.durations import Duration, timeout_span
from django_durable.engine.history import NEW, Entry
from django_durable.engine.passes import Pass
from django_durable.errors import ConfigError, SignalTimeoutError, first_line, message_of, printable
from django_durable.features.rows import store
from django_durable.features.rows.tokens import ROW_PREFIX
from django_durable.payloads import dumps
from django_durable.runs.checkpoint_model import SETTLED


class _Row:
    def __init__(self, model: type[Model], pk: Any, condition: Q) -> None:
        if not (
            isinstance(model, type) and issubclass(model, Model) and model is not Model and not model._meta.abstract
        ):
            raise ConfigError(f"{model!r} is not a model. Write wait_until(Order, order.pk, Q(status='paid')).")
        if pk is None or isinstance(pk, Model):
            raise ConfigError(f"{pk!r} is not a primary key. Pass the pk of a {model._meta.label} that is saved.")
        if not isinstance(condition, Q):
            raise ConfigError(f"{condition!r} is not a condition. Pass a Q, such as Q(status='paid').")
        self.name = printable(f"{model._meta.label} {pk}")
        self.gone = f"{self.name} does not exist."
        try:
            self.token = store.saved_token(model, pk)
            # A replica may not have the save that woke the run.
            row = model._base_manager.using(router.db_for_write(model)).filter(pk=pk).order_by()
            self._query = row.values_list(Exists(row.filter(condition)), flat=True)
        except (FieldError, ValidationError, TypeError, ValueError) as error:
            raise ConfigError(f"wait_until cannot look for {self.name}: {error} Correct the key or the Q.") from error

    def look(self, current: Pass) -> str:
        """The status that the wait has by the row alone. It is the project's query, and so runs in its session."""
        try:
            found = list(self._query.all())
        except Error as error:
            current.stop_if_databases_fault(error)
            current.block(f"wait_until cannot read {self.name}: {first_line(message_of(error))}")
        return "failed" if not found else "completed" if found[0] else "waiting"


def wait_until(
    current: Pass, model: type[Model], pk: Any, condition: Q, timeout: Duration | None, recheck: Duration
) -> None:
    row, span, interval = _Row(model, pk, condition), timeout_span(timeout), timeout_span(recheck)
    if interval is None or interval < bounds.INTERVAL_MILLISECONDS * 1000:
        raise ConfigError(f'recheck={recheck!r} is not {bounds.INTERVAL_MILLISECONDS} ms or more. Use, say, "1h".')
    entry = current.advance("until", row.name)
    if entry.status not in SETTLED:
        _wait(current, entry, row, span, interval)
        current.mode.deliver(entry)
    if entry.status == "timed_out":
        raise current.note_source(SignalTimeoutError(row.name), entry)
    if entry.status == "failed":
        raise current.note_source(model.DoesNotExist(row.gone), entry)  # type: ignore[attr-defined]


def _wait(current: Pass, entry: Entry, row: _Row, span: int | None, interval: int) -> None:
    if entry.status == NEW and row.look(current) == "completed":
        current.complete(entry)
        return
    while True:
        # The row is read after this has committed, so that a save is either seen there or signalled.
        token, is_last_look = _watch(current, entry, row, span, interval)
        if (status := row.look(current)) != "waiting" or is_last_look:
            break
        current.mode.pause(entry, f"waits for {row.name}")
    if status == "failed":
        entry.error = dumps({"message": row.gone, "traceback": "", "types": ["DoesNotExist"]})
    with current.transaction(entry):
        store.stop_watching(entry.run_id, entry.position, token)
        current.record(entry, "timed_out" if status == "waiting" else status)
    log.event(current.run, "timed out waiting for %s" if status == "waiting" else "stopped waiting for %s", row.name)


def _watch(current: Pass, entry: Entry, row: _Row, span: int | None, interval: int) -> tuple[str, bool]:
    """Park, and set the time of the next look. Returns the wait's token, and whether its deadline has come."""
    with current.transaction(entry) as now:
        detail = json.loads(entry.detail or "{}")
        if entry.status == NEW or "reopened" in detail:
            token = ROW_PREFIX + current.run.derive(entry.position)
            detail = {"tokens": [token], "deadline": None if span is None else now + span}
        (token,), deadline = detail["tokens"], detail["deadline"]
        store.watch(entry.run_id, entry.position, token, row.token, deadline)
        entry.detail, entry.error = dumps(detail), None
        entry.wake_at = now + interval if deadline is None else min(now + interval, deadline)
        current.record(entry, "waiting")
    return token, deadline is not None and deadline <= now
