"""Which actions a run's page offers: for the run as a whole, and for each of its open checkpoints."""

from typing import Any, NamedTuple
from urllib.parse import urlencode

from django.http import HttpRequest, QueryDict

from django_durable.admin import forms
from django_durable.admin.actions import ACTIONS, approve_tokens
from django_durable.admin.base import may
from django_durable.describe import wording
from django_durable.models import Checkpoint, Run

# Of one wait's tokens, this many get buttons in the timeline. The forms take any other.
_TOKENS = 5


class _Offer(NamedTuple):
    name: str
    # They name the checkpoint, and the index of one of its tokens.
    fields: dict[str, int]
    # The token that it is about, if the wait has several.
    token: str = ""


def sole_open(run: Run) -> Checkpoint | None:
    """The run's open checkpoint, unless it has several."""
    found = list(run.checkpoints.open().defer("result", "error")[:2])
    return found[0] if len(found) == 1 else None


def for_run(request: HttpRequest, run: Run, sole: Checkpoint | None) -> list[dict[str, Any]]:
    offers = _clicks(run, sole) if sole else []
    compensated = run.status == "failed" and run.checkpoints.filter(kind="undo").exists()
    if (run.status in ("failed", "blocked") or run.checkpoints.replaced().exists()) and not compensated:
        offers.append(_Offer("retry", {}))
    if not run.has_ended:
        offers += [_Offer(name, {}) for name in ("signal", "update", "mint", "cancel")]
    return _permitted(request, offers)


def for_checkpoint(request: HttpRequest, run: Run, checkpoint: Checkpoint) -> list[dict[str, Any]]:
    # A signal on a replaced wait's token would go to the other run.
    if run.has_ended or checkpoint.replaced_by:
        return []
    offers, here = _clicks(run, checkpoint)[: 2 * _TOKENS], {"position": checkpoint.position}
    tokens = wording.ordinary_tokens(checkpoint)
    for index, token in enumerate(tokens[:_TOKENS]):
        offers += [_Offer(name, {**here, "index": index}, token if tokens[1:] else "") for name in ("signal", "mint")]
    if checkpoint.kind == "update":
        offers.append(_Offer("update", here))
    return _permitted(request, offers)


def _clicks(run: Run, checkpoint: Checkpoint) -> list[_Offer]:
    """The actions that need no form."""
    here = {"position": checkpoint.position}
    if checkpoint.status != "waiting":
        return [_Offer("wake", here)] if run.status == "suspended" else []
    # A branch goes on waiting while another one's step keeps the run running.
    is_listening = run.status == "suspended" or (run.status == "running" and checkpoint.seen is not None)
    if checkpoint.replaced_by or not is_listening:
        return []
    several = len(wording.ordinary_tokens(checkpoint)) > 1
    return [
        _Offer(name, {**here, "index": index}, token if several else "")
        for index, token in enumerate(approve_tokens(checkpoint))
        for name in ("approve", "reject")
    ]


def _permitted(request: HttpRequest, offers: list[_Offer]) -> list[dict[str, Any]]:
    return [
        {**offer._asdict(), "action": ACTIONS[offer.name], "query": urlencode(offer.fields)}
        for offer in offers
        if may(request, ACTIONS[offer.name].permission)
    ]


def initial(run: Run, query: QueryDict) -> dict[str, str]:
    """What fills in a form: the wait that its link names, or else the run's only wait of the kind."""
    waits, index = run.checkpoints.filter(status="waiting").defer("result", "error"), 0
    if "position" in query:
        # Never another wait's token in place of one that has ended.
        link = forms.AnswerForm({"position": query["position"], "index": query.get("index", 0)})
        if not link.is_valid():
            return {}
        waits, index = waits.filter(position=link.cleaned_data["position"]), link.cleaned_data["index"]
    signals = [wording.ordinary_tokens(each) for each in waits.filter(kind__in=["signal", "any"])[:2]]
    updates = [each.name for each in waits.filter(kind="update")[:2]]
    return {
        "token": dict(enumerate(signals[0])).get(index, "") if len(signals) == 1 else "",
        "name": updates[0] if len(updates) == 1 else "",
    }
