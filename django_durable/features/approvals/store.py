"""An approval's changes of state. The caller holds its run's row, which orders them against each other."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any
from uuid import UUID

from django.contrib.auth import get_user_model
from django.db.models import TextField
from django.db.models.functions import Cast

from django_durable import instants
from django_durable.features.approvals.models import (
    SAID,
    Approval,
    Approver,
    Exclusion,
    Vote,
    approval_token,
)
from django_durable.payloads import dumps, stored
from django_durable.runs.batches import batches
from django_durable.signals import sending
from django_durable.signals.models import BufferedSignal

_UNDECIDED = {"status": "open", "decided_at": None, "user_id": None, "username": "", "comment": "", "data": None}


def request(
    approval: Approval, approvers: Iterable[tuple[str, str]], excluded: Collection[str], now: int, span: int | None
) -> None:
    approval.created_at = now
    approval.expires_at = None if span is None else now + span
    approval.save(force_insert=True)
    Approver.objects.bulk_create(Approver(approval_id=approval.pk, kind=kind, name=name) for kind, name in approvers)
    Exclusion.objects.bulk_create(Exclusion(approval_id=approval.pk, user_key=key) for key in excluded)


def escalate(approval_id: str, approvers: Iterable[tuple[str, str]]) -> list[int]:
    """Returns the keys of the rows that it added."""
    present = set(Approver.objects.filter(approval__pk=approval_id).values_list("kind", "name"))
    added = [Approver(approval_id=approval_id, kind=kind, name=name) for kind, name in approvers]
    return [each.pk for each in Approver.objects.bulk_create(a for a in added if (a.kind, a.name) not in present)]


def take_back_escalation(added: Sequence[int]) -> set[UUID]:
    """Returns the approval that it was of, if it added anyone."""
    narrowed = set(Approver.objects.filter(pk__in=added[:1]).values_list("approval", flat=True))
    for keys in batches(added):
        Approver.objects.filter(pk__in=keys).delete()
    return narrowed


def recount(approval_id: UUID) -> None:
    """Drop the votes of those who may no longer decide it, and a decision that rests on them and is still unread."""
    row, votes = Approval.objects.filter(pk=approval_id), Vote.objects.filter(approval=approval_id)
    users = get_user_model()._base_manager
    void = [each.pk for each in votes if not row.addressed_to(users.filter(pk=each.user_key).first()).exists()]
    if not void:
        return
    votes.filter(pk__in=void).delete()
    row.update(in_favour=votes.filter(approved=True).count())
    if not votes.filter(approved=False).exists() and row.exclude(decided_at=None).update(**_UNDECIDED):
        BufferedSignal.objects.filter(token=approval_token(approval_id)).delete()


def open_afresh(approval_id: str, now: int) -> int | None:
    """With no votes and its whole timeout. Returns the new deadline."""
    row = Approval.objects.filter(pk=approval_id)
    began, expiry = row.values_list("created_at", "expires_at").get()
    expires_at = None if expiry is None else now + instants.from_datetime(expiry) - instants.from_datetime(began)
    row.update(created_at=now, expires_at=expires_at, in_favour=0, **_UNDECIDED)
    Vote.objects.filter(approval__pk=approval_id).delete()
    BufferedSignal.objects.filter(token=approval_token(approval_id)).delete()
    return expires_at


def cast(approval: Approval, vote: Vote, now: int) -> None:
    """`approval` was read under the lock, and is open. Only the vote that decides it wakes the run."""
    vote.approval_id, vote.decided_at = approval.pk, now
    vote.save(force_insert=True)
    row, in_favour = Approval.objects.filter(pk=approval.pk), approval.in_favour + vote.approved
    if vote.approved and in_favour < approval.quorum:
        row.update(in_favour=in_favour)
        return
    said = {name: getattr(vote, name) for name in SAID}
    row.update(status="approved" if vote.approved else "rejected", in_favour=in_favour, **said)
    _tell_run(row.get())


def withdraw_from_outside(approval: Approval, now: int) -> None:
    """One that closed with its run is withdrawn too, or a retry would open it again."""
    if approval.status_at(now) in ("open", "closed"):
        approval.status = "withdrawn"
        approval.save(update_fields=["status"])
        _tell_run(approval)


def withdraw(approval_id: str, now: int, *, is_awaited: bool) -> str:
    """A decision that came first stands, and is returned here instead of as a signal. Another branch may await it."""
    approval = Approval.objects.get(pk=approval_id)
    if approval.status == "open":
        approval.status = "withdrawn" if approval.status_at(now) == "open" else "expired"
        approval.save(update_fields=["status"])
    BufferedSignal.objects.filter(token=approval_token(approval_id)).delete()
    if is_awaited:
        sending.buffer(approval_token(approval_id), _report(approval), owner=approval.run_id)
    return _report(approval)


def expire(approval_id: str) -> str:
    Approval.objects.filter(pk=approval_id, status="open").update(status="expired")
    return _report(Approval.objects.get(pk=approval_id))


def _tell_run(approval: Approval) -> None:
    sending.send(approval_token(approval.pk), _report(approval), owner=approval.run_id)


def _report(approval: Approval) -> str:
    """The payload that tells a run how its approval ended. Its note "votes" has the notes of each vote's data."""
    if approval.decided_at is None:
        return dumps({"closed": approval.status})
    *earlier, last = map(_report_of, approval.votes.all())
    texts = Vote.objects.filter(approval=approval.pk).values_list(Cast("data", TextField()), flat=True)
    notes = [stored.notes_of(text) for text in texts]
    return stored.with_notes(dumps({**last, "earlier": earlier} if earlier else last), votes=notes)


def _report_of(vote: Vote) -> dict[str, Any]:
    said = {name: getattr(vote, name) for name in SAID}
    return {"approved": vote.approved, **said, "decided_at": instants.from_datetime(vote.decided_at)}
