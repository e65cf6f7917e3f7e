"""Sending signals."""

from datetime import datetime
from typing import Any

from django.db.models import Model

from django_durable import db
from django_durable.client.runs import start
from django_durable.definition.workflows import Workflow
from django_durable.durations import Duration
from django_durable.models import BufferedSignal, Run, SignalWaiter
from django_durable.names import check_name, check_token
from django_durable.payloads import UNTYPED
from django_durable.store.signals import SignalResult, send


@db.needs_tables
def signal(token: str, payload: Any = None, *, idempotency_key: str | None = None) -> SignalResult:
    """Give `payload` to the run that waits on `token`, or buffer it for the next that does."""
    return send(*_checked(token, payload, idempotency_key))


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
) -> Run:
    """Start the run unless it exists, then signal, in one transaction."""
    checked = _checked(token, payload, idempotency_key)
    with db.transaction():
        run_id = check_name(run_id, "run id")
        run = start(workflow, input, run_id=run_id, subject=subject, queue=queue, priority=priority, delay=delay)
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
    text = UNTYPED.encode(payload, f"The payload for {token!r}")
    return token, text, None if key is None else check_name(key, "idempotency key")
