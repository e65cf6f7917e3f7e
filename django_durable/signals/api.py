"""Sending signals."""

from datetime import datetime
from typing import Any

from django.db.models import Model

from django_durable import db
from django_durable.definition.workflows import Workflow, resolve
from django_durable.durations import Duration, timeout_span
from django_durable.names import check_name, check_token
from django_durable.payloads import UNTYPED
from django_durable.runs import api as run_api
from django_durable.runs.api import StartOptions
from django_durable.runs.run_model import Run
from django_durable.signals.models import BufferedSignal, SignalWaiter
from django_durable.signals.sending import SignalResult, send


@db.needs_tables
def signal(
    token: str, payload: Any = None, *, idempotency_key: str | None = None, ttl: Duration | None = None
) -> SignalResult:
    """Give `payload` to the run that waits on `token`, or buffer it for the next that does, if that is within `ttl`."""
    return send(*_checked(token, payload, idempotency_key), ttl=timeout_span(ttl))


@db.needs_tables
def signal_with_start(
    workflow: Workflow[Any] | str,
    input: Any = None,
    *,
    run_id: str,
    token: str,
    payload: Any = None,
    idempotency_key: str | None = None,
    subject: Model | None = None,
    queue: str | None = None,
    priority: int | None = None,
    delay: Duration | datetime | None = None,
    restart: bool = False,
) -> Run:
    """Start the run unless it exists, and signal, in one transaction. With `restart`, also if it has ended."""
    checked, run_id = _checked(token, payload, idempotency_key), check_name(run_id, "run id")
    definition = resolve(workflow)
    options = StartOptions(run_id, subject, queue, priority, delay, restart)
    with db.transaction():
        planned = run_api.plan_start(definition, definition.encode_input(input), options)
        if restart:
            # The signal goes first, since a repeat must not restart the run.
            sent = send(*checked, restarts=run_id, restart_with=planned.dumps())
            return run_api.launch(planned, restart=not sent.duplicate)
        run = run_api.launch(planned, restart=False)
        send(*checked)
    return run


def answer(run_id: str, position: int, token: str, payload: Any) -> bool:
    """Signal only if that very wait is still open, so that a second click is not buffered for the next one."""
    checked = _checked(token, payload, None)
    with db.transaction():
        Run.objects.filter(pk=run_id).lock_unfinished()
        waiter = SignalWaiter.objects.filter(token=token, run=run_id, position=position)
        if not waiter.exclude(deadline__lte=db.now()).exists() or BufferedSignal.objects.filter(token=token).exists():
            return False
        send(*checked)
    return True


def _checked(token: str, payload: Any, key: str | None) -> tuple[str, str, str | None]:
    token = check_token(token)
    return token, *encode_message(token, payload, key)


def encode_message(name: str, payload: Any, key: str | None) -> tuple[str, str | None]:
    text = UNTYPED.encode(payload, f"The payload for {name!r}")
    return text, None if key is None else check_name(key, "idempotency key")
