"""Cutting calls out of a history, with all that they opened or consumed. The caller holds the run's row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from django.db.models import F, Value
from django.db.models.functions import Concat

from django_durable import db
from django_durable.models import Approval, BufferedSignal, Checkpoint, Event, Run, SetAside, Webhook
from django_durable.models.approval import approval_token
from django_durable.names import CHILD_PREFIX, ENGINE_PREFIX, MAP_PREFIX
from django_durable.store import approvals, endings, fanouts, set_aside, streams
from django_durable.store.families import batches, lock_with_descendants

# The `parent_token` of a child whose start was set aside. Nothing waits on it, and no repair resumes that child.
DISOWNED_PREFIX = f"{ENGINE_PREFIX}disowned:"
_APPROVAL_PREFIX = approval_token("")
_WAITS = ("signal", "update", "any", "broadcast", "callback", "decision", "join")


@dataclass
class Cut:
    run: Run
    # Both by position, and without their values.
    kept: list[Checkpoint]
    doomed: list[Checkpoint]

    def results(self, checkpoints: Sequence[Checkpoint], kind: str) -> dict[int, Any]:
        """By position."""
        wanted = {each.position for each in checkpoints if each.kind == kind and each.status == "completed"}
        rows = Checkpoint.objects.filter(run=self.run.pk, kind=kind).values_list("position", "result")
        return {position: result for position, result in rows if position in wanted} if wanted else {}


def apply(cut: Cut, action: str, *, redeliver: bool = True, batch: str | None = None) -> None:
    run, now = cut.run, db.now()
    closed = {*_close_children(cut), *_close_approvals(cut), *_close_hooks(cut, now)}
    for tokens in batches(list(closed)):
        BufferedSignal.objects.filter(token__in=tokens).delete()
        SetAside.objects.filter(run=run.pk, token__in=tokens).update(offer=None)
    reopened = _reopen_approvals(cut, now)
    _take_back_escalations(cut, closed)
    keys = {each.name for each in cut.doomed if each.kind == "event"}
    for unset in batches(list(keys - {each.name for each in cut.kept if each.kind == "event"})):
        Event.objects.filter(run=run.pk, key__in=unset).delete()
    if not redeliver:
        SetAside.objects.filter(run=run.pk).offered().exclude(token__startswith=CHILD_PREFIX).update(offer=None)
    consumed = [each for each in _consumed(cut.doomed) if each.token not in closed and each.token not in reopened]
    set_aside.move(run, cut.doomed, [each for each in consumed if _is_offered(each, redeliver)], action)
    streams.withdraw(run.pk, cut.kept)
    set_aside.renew_generation(run, cut.kept, batch)


def _close_children(cut: Cut) -> Iterator[str]:
    """Each of these three yields the tokens that it has closed."""
    groups = []
    for ids in batches(list(cut.results(cut.doomed, "child").values())):
        groups.append(Run.objects.filter(pk__in=ids))
        groups[-1].update(parent_token=Concat(Value(DISOWNED_PREFIX), F("pk")))
        yield from (CHILD_PREFIX + each for each in ids)
    for progress in (each.detail for each in cut.doomed if each.kind == "map" and each.detail):
        groups.append(fanouts.members_of(cut.run.pk, progress))
        yield MAP_PREFIX + progress["prefix"]
    for group in groups:
        unfinished = [pk for pk, is_unfinished in lock_with_descendants(group).items() if is_unfinished]
        endings.cancel_families(unfinished, compensate=False)


def _close_approvals(cut: Cut) -> Iterator[str]:
    for ids in batches([result[0] for result in cut.results(cut.doomed, "approval").values()]):
        # Not "closed", which a retry would open again.
        Approval.objects.filter(pk__in=ids, status__in=["open", "closed"]).update(status="withdrawn")
        yield from map(approval_token, ids)


def _close_hooks(cut: Cut, now: int) -> Iterator[str]:
    for tokens in batches([result[0] for result in cut.results(cut.doomed, "webhook").values()]):
        Webhook.objects.filter(run=cut.run.pk, signal_token__in=tokens, revoked_at=None).update(revoked_at=now)
        yield from tokens


def _reopen_approvals(cut: Cut, now: int) -> set[str]:
    """Those that were requested before the cut and ended after it are to be decided afresh. Returns their tokens."""
    ended = {each.token for each in cut.doomed} - {each.token for each in cut.kept}
    # The released code does not record which approval a withdrawal was of.
    before, after = (any(c.kind == "withdrawal" and not c.token for c in part) for part in (cut.kept, cut.doomed))
    reopened = set()
    for position, (approval_id, _) in cut.results(cut.kept, "approval").items():
        row, token = Approval.objects.filter(pk=approval_id), approval_token(approval_id)
        if token in ended or (after and not before and row.filter(status="withdrawn").exists()):
            expires_at = approvals.open_afresh(approval_id, now)
            Checkpoint.objects.filter(run=cut.run.pk, position=position).update(result=[approval_id, expires_at])
            reopened.add(token)
    return reopened


def _take_back_escalations(cut: Cut, closed: set[str]) -> None:
    """With the votes that they allowed, unless that approval is over."""
    over = closed | {each.token for each in cut.kept}
    escalations = cut.results(cut.doomed, "escalation").values()
    for approval_id in {each for added in escalations for each in approvals.take_back_escalation(added)}:
        if approval_token(approval_id) not in over:
            approvals.recount(approval_id)


def _consumed(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """The waits that took a signal, in the order in which they did."""
    turns, latest = {}, 0
    for each in checkpoints:
        latest = max(latest, each.seen or 0)
        turns[each.position] = each.seen or latest
    waits = [each for each in checkpoints if each.kind in _WAITS and each.status == "completed"]
    return sorted(waits, key=lambda each: turns[each.position])


def _is_offered(wait: Checkpoint, redeliver: bool) -> bool:
    token = wait.token or ""
    if token.startswith(CHILD_PREFIX):
        # A child ends once, so without this the wait never would. One that was retried since speaks for itself.
        goes_on = Run.objects.filter(pk=token.removeprefix(CHILD_PREFIX)).unfinished().exists()
        return not (goes_on or BufferedSignal.objects.filter(token=token).exists())
    # An approval that was not reopened was closed by a call that is kept.
    return redeliver or token.startswith(_APPROVAL_PREFIX)
