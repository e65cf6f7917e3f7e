"""How approvals join the kernel."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from django.contrib.admin import AdminSite
from django.db.models import QuerySet
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext_lazy

from django_durable.features.approvals import store
from django_durable.features.approvals.models import APPROVAL_PREFIX, Approval, approval_token
from django_durable.presentation.hooks import PageHooks
from django_durable.runs.batches import batches
from django_durable.runs.checkpoint_kinds import CheckpointKind
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.hooks import RunHooks
from django_durable.runs.leases import Snapshot
from django_durable.runs.run_model import Run
from django_durable.runs.truncation import Truncation
from django_durable.signals.token_prefixes import TokenPrefix


class ApprovalHooks(RunHooks):
    run_columns = ("durable_approvals.run_id",)

    def on_close(self, run_ids: Sequence[str]) -> None:
        Approval.objects.filter(run__in=run_ids, status="open").update(status="closed")

    def on_continue_as_new(self, run: Snapshot) -> None:
        Approval.objects.filter(run=run.run_id, status="open").update(status="withdrawn")

    def on_reopen(self, run_ids: Sequence[str]) -> None:
        # A run that is blocked on its way to being cancelled stays on that way, so its approvals stay closed.
        resumed = Run.objects.filter(pk__in=run_ids).exclude(cancelling=True, ended_at=None)
        Approval.objects.filter(run__in=resumed.values("pk"), status="closed").update(status="open")

    def on_truncate(self, truncation: Truncation, now: int) -> None:
        withdrawn = set(_close_approvals(truncation))
        reopened = _reopen_approvals(truncation, now)
        _take_back_escalations(truncation, withdrawn)
        truncation.closed_tokens |= withdrawn | reopened


class ApprovalTokens(TokenPrefix):
    prefixes = (APPROVAL_PREFIX,)
    is_sent_once = True

    def titles(self, tokens: Collection[str]) -> Mapping[str, str]:
        ids = [token.removeprefix(APPROVAL_PREFIX) for token in tokens]
        rows = Approval.objects.filter(pk__in=ids).values_list("pk", "title")
        return {approval_token(pk): title for pk, title in rows}

    def describe(self, token: str, name: str, title: str | None) -> str:
        return _("a decision") if title is None else _("a decision on “%(title)s”") % {"title": title}


class ApprovalPages(PageHooks):
    def register(self, site: AdminSite) -> None:
        from django_durable.features.approvals.admin import ApprovalAdmin

        site.register(Approval, ApprovalAdmin)

    def logged_rows_of_runs(self, run_ids: Sequence[str]) -> Sequence[QuerySet[Any]]:
        return [Approval.objects.filter(run__in=run_ids)]


def _close_approvals(cut: Truncation) -> Iterator[str]:
    for ids in batches([result[0] for result in cut.results(cut.removed, "approval").values()]):
        # Not "closed", which a retry would open again.
        Approval.objects.filter(pk__in=ids, status__in=["open", "closed"]).update(status="withdrawn")
        yield from map(approval_token, ids)


def _reopen_approvals(cut: Truncation, now: int) -> set[str]:
    """Those that were requested before the cut and ended after it are to be decided afresh. Returns their tokens."""
    ended = {each.token for each in cut.removed} - {each.token for each in cut.kept}
    # Format 1 did not record which approval a withdrawal was of.
    before, after = (any(c.kind == "withdrawal" and not c.token for c in part) for part in (cut.kept, cut.removed))
    reopened = set()
    for position, (approval_id, _expires_at) in cut.results(cut.kept, "approval").items():
        row, token = Approval.objects.filter(pk=approval_id), approval_token(approval_id)
        if token in ended or (after and not before and row.filter(status="withdrawn").exists()):
            expires_at = store.open_afresh(approval_id, now)
            Checkpoint.objects.filter(run=cut.run.pk, position=position).update(result=[approval_id, expires_at])
            reopened.add(token)
    return reopened


def _take_back_escalations(cut: Truncation, closed: set[str]) -> None:
    """With the votes that they allowed, unless that approval is over."""
    over = closed | {each.token for each in cut.kept}
    escalations = cut.results(cut.removed, "escalation").values()
    for approval_id in {each for added in escalations for each in store.take_back_escalation(added)}:
        if approval_token(approval_id) not in over:
            store.recount(approval_id)


HOOKS = (
    CheckpointKind("approval", gettext_lazy("Approval requested"), shows_result=False),
    CheckpointKind(
        "decision",
        gettext_lazy("Wait for a decision"),
        takes_signal=True,
        log_phrase="a decision",
        plural=ngettext_lazy("%(count)s decision", "%(count)s decisions", "number"),
        shows_result=False,
    ),
    CheckpointKind("escalation", gettext_lazy("Approval escalated"), shows_result=False),
    CheckpointKind("withdrawal", gettext_lazy("Approval closed"), shows_result=False),
    ApprovalHooks(),
    ApprovalTokens(),
    ApprovalPages(),
)
