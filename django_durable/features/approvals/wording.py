"""An approval in words, for people who do not read JSON. All of it is plain text, which a template escapes."""

from collections.abc import Iterable
from typing import Any

from django.utils.text import Truncator, capfirst, get_text_list
from django.utils.translation import gettext as _

from django_durable.errors import printable
from django_durable.features.approvals.models import Approval, approval_token
from django_durable.presentation.formatting import pretty
from django_durable.presentation.waits import tokens_of
from django_durable.runs.checkpoint_model import Checkpoint

_SUMMARY_LENGTH = 160


def rows(value: Any, label: str) -> list[tuple[str, str]]:
    """Return `value` as (label, text) rows: one for each item of a dict, none for None, or else one under `label`."""
    if value is None:
        return []
    items = value.items() if isinstance(value, dict) else [(label, value)]
    return [(printable(capfirst(key.replace("_", " "))), _plain(each)) for key, each in items]


def _plain(value: Any) -> str:
    """Return one value as text: a boolean as Yes or No, a string as it is, and None as ""."""
    if isinstance(value, bool):
        return _("Yes") if value else _("No")
    if value is None or isinstance(value, str):
        return printable(value or "")
    return pretty(value)


def summary(details: Any) -> str:
    """Return the start of the details, on one line."""
    pairs = (f"{label}: {text}" if label else text for label, text in rows(details, "") if text)
    return Truncator(" ".join(" · ".join(pairs).split())).chars(_SUMMARY_LENGTH)


def verdict(approval: Approval) -> str:
    """Return who approved or rejected the approval, or "" if it has not been decided."""
    if approval.status == "rejected":
        return _("Rejected by %(name)s") % {"name": approval.username}
    if approval.status != "approved":
        return ""
    names = [each.username for each in approval.votes.all()] if approval.quorum > 1 else [approval.username]
    return _("Approved by %(name)s") % {"name": get_text_list(list(names), _("and"))}


def tally(approval: Approval) -> str:
    """Return the progress towards the quorum, such as "1 of 3 approvals", or "" if one vote is enough."""
    counts = {"count": approval.in_favour, "quorum": approval.quorum}
    return _("%(count)d of %(quorum)d approvals") % counts if approval.quorum > 1 else ""


def approvers(approval: Approval) -> str:
    """List the approvers as the workflow named them, so that a misspelt group or permission can be spotted."""
    words = {"user": _("user %(name)s"), "group": _("group “%(name)s”"), "permission": _("holders of %(name)s")}
    return ", ".join(words[each.kind] % {"name": each.name} for each in approval.approvers.order_by("pk"))


def excluded(approval: Approval) -> str:
    """List the users who may not decide the approval."""
    return ", ".join(_("user %(name)s") % {"name": each.user_key} for each in approval.exclusions.order_by("user_key"))


def not_yours(user: Any) -> str:
    """Return the notice for an approval that the user may not see.

    The text is the same whether or not the approval exists, so that it reveals nothing.
    """
    return _(
        "You are logged in as %(name)s, and this account has no approval at this address. "
        "If the link was sent to another of your accounts, switch to that one."
    ) % {"name": user.get_username()}


def approvals_awaited(checkpoints: Iterable[Checkpoint]) -> list[str]:
    """Return the ids of the approvals that these checkpoints wait for, or have waited for."""
    prefix = approval_token("")
    return [token.removeprefix(prefix) for each in checkpoints for token in tokens_of(each) if token.startswith(prefix)]
