"""An approval in words, for people who do not read JSON. All of it is plain text, which a template escapes."""

from collections.abc import Iterable
from textwrap import indent
from typing import Any

from django.utils.text import Truncator, capfirst, get_text_list
from django.utils.translation import gettext as _

from django_durable.errors import clipped, printable
from django_durable.features.approvals.models import APPROVAL_PREFIX, Approval
from django_durable.presentation.waits import tokens_of
from django_durable.runs.checkpoint_model import Checkpoint

_SUMMARY_LENGTH = 160


def rows(value: Any, label: str) -> list[tuple[str, str]]:
    """Return `value` as (label, text) rows: one for each item of a dict, none for None, or else one under `label`."""
    if value is None:
        return []
    items = value.items() if isinstance(value, dict) else [(label, value)]
    return [(printable(capfirst(key.replace("_", " "))), plain(each)) for key, each in items]


def plain(value: Any) -> str:
    """Return one value as text: a boolean as Yes or No, None as "", and a list or a dict with no JSON syntax."""
    if isinstance(value, bool):
        return _("Yes") if value else _("No")
    if isinstance(value, dict):
        return clipped("\n".join(_entry(label, text) for label, text in rows(value, "")))
    if isinstance(value, list):
        return clipped(_listed(value))
    return "" if value is None else printable(str(value))


def _entry(label: str, text: str) -> str:
    """Return one item of a dict. A text of several lines is indented under its label."""
    return f"{label}:\n{indent(text, '  ')}" if "\n" in text else f"{label}: {text}"


def _listed(items: list[Any]) -> str:
    """Return the items with commas between them, or with bullets if commas would not keep them apart."""
    texts = [plain(each) for each in items]
    if any(isinstance(each, dict) for each in items) or any("," in text or "\n" in text for text in texts):
        return "\n".join("• " + text.replace("\n", "\n  ") for text in texts)
    return ", ".join(texts)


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


def own_request() -> str:
    """Return the notice for an approver whom the approval excludes."""
    return _("You cannot decide your own request, or any other that excludes you. Another approver has to.")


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
    tokens = [token for each in checkpoints for token in tokens_of(each)]
    return [token.removeprefix(APPROVAL_PREFIX) for token in tokens if token.startswith(APPROVAL_PREFIX)]
