"""An approval's changes of state. The caller holds its run's row, which orders them against each other."""

from collections.abc import Iterable
from typing import Any

from django_durable import instants
from django_durable.models import Approval, Approver, BufferedSignal
from django_durable.models.approval import approval_token
from django_durable.payloads import dumps
from django_durable.store import signals


def request(approval: Approval, approvers: Iterable[tuple[str, str]], now: int, span: int | None) -> None:
    approval.created_at = now
    approval.expires_at = None if span is None else now + span
    approval.save(force_insert=True)
    Approver.objects.bulk_create(Approver(approval_id=approval.pk, kind=kind, name=name) for kind, name in approvers)


def decide(approval: Approval, now: int, **decision: Any) -> dict[str, Any]:
    Approval.objects.filter(pk=approval.pk).update(decided_at=now, **decision)
    payload = _report(Approval.objects.get(pk=approval.pk))
    signals.send(approval_token(approval.pk), dumps(payload), owner=approval.run_id)
    return payload


def withdraw(approval_id: str, now: int, *, is_awaited: bool) -> dict[str, Any]:
    """A decision that came first stands, and is returned here instead of as a signal. Another branch may await it."""
    approval = Approval.objects.get(pk=approval_id)
    if approval.status == "open":
        approval.status = "withdrawn" if approval.status_at(now) == "open" else "expired"
        approval.save(update_fields=["status"])
    BufferedSignal.objects.filter(token=approval_token(approval_id)).delete()
    if is_awaited:
        signals.buffer(approval_token(approval_id), dumps(_report(approval)), owner=approval.run_id)
    return _report(approval)


def expire(approval_id: str) -> dict[str, Any]:
    Approval.objects.filter(pk=approval_id, status="open").update(status="expired")
    return _report(Approval.objects.get(pk=approval_id))


def _report(approval: Approval) -> dict[str, Any]:
    """The payload that tells a run how its approval ended."""
    if approval.decided_at is None:
        return {"closed": approval.status}
    return {
        "approved": approval.status == "approved",
        "user_id": approval.user_id,
        "username": approval.username,
        "comment": approval.comment,
        "data": approval.data,
        "decided_at": instants.from_datetime(approval.decided_at),
    }
