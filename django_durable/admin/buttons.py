"""Which actions a run's page offers, for the run and for each open checkpoint, and why it lacks the others."""

from typing import Any, NamedTuple
from urllib.parse import urlencode

from django.http import HttpRequest, QueryDict
from django.utils.translation import gettext as _

from django_durable.admin.actions import ACTIONS, ON_CHECKPOINTS, approve_tokens
from django_durable.errors import printable
from django_durable.features.repairs.admin import run_actions
from django_durable.presentation import waits
from django_durable.presentation import waits as presentation_waits
from django_durable.presentation.admin import forms as presentation_forms
from django_durable.presentation.admin.action_view import new_key
from django_durable.presentation.admin.base import may
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.run_model import Run

# Of one wait's tokens, this many get buttons in the timeline. The forms take any other.
_TOKENS = 5


class _Button(NamedTuple):
    name: str
    # They name the checkpoint, and the index of one of its tokens.
    fields: dict[str, int]
    # The token that it is about, if the wait has several.
    token: str = ""
    # Why it has no button.
    obstacle: str = ""


class Buttons(NamedTuple):
    buttons: list[dict[str, Any]]
    # The labels of the actions that have no button, by the reason.
    missing: list[tuple[str, list[str]]]


def sole_open(run: Run) -> Checkpoint | None:
    """The run's open checkpoint, unless it has several."""
    found = list(Checkpoint.objects.filter(run=run.pk).open().without_values()[:2])
    return found[0] if len(found) == 1 else None


def for_run(request: HttpRequest, run: Run, sole: Checkpoint | None, now: int) -> Buttons:
    offers = _clicks(run, sole, now) if sole else []
    offers += [
        _Button(name, {}, obstacle=each.obstacle(run)) for name, each in ACTIONS.items() if name not in ON_CHECKPOINTS
    ]
    return _sorted_out(request, offers)


def for_checkpoint(request: HttpRequest, run: Run, checkpoint: Checkpoint, now: int) -> Buttons:
    # A signal on a replaced wait's token would go to the other run. Its row says so.
    if run.has_ended or checkpoint.replaced_by:
        return Buttons([], [])
    offers, here = _clicks(run, checkpoint, now)[: 2 * _TOKENS], {"position": checkpoint.position}
    tokens = waits.ordinary_tokens(checkpoint)
    for index, token in enumerate(tokens[:_TOKENS]):
        offers += [_Button(name, {**here, "index": index}, token if tokens[1:] else "") for name in ("signal", "mint")]
    if checkpoint.kind == "update":
        offers.append(_Button("update", here))
    # The top of the page says once which permissions are lacking.
    return _sorted_out(request, [each for each in offers if may(request, ACTIONS[each.name].permission)])


def _clicks(run: Run, checkpoint: Checkpoint, now: int) -> list[_Button]:
    """The actions that need no form."""
    here = {"position": checkpoint.position}
    if checkpoint.status != "waiting":
        return [_Button("wake", here, obstacle=run_actions.to_wake(run, checkpoint, now))]
    # A branch goes on waiting while another one's step keeps the run running.
    is_listening = run.status == "suspended" or (run.status == "running" and checkpoint.seen is not None)
    obstacle = "" if is_listening else _("The run is %(status)s, and cannot take an answer.") % {"status": run.status}
    if checkpoint.replaced_by:
        obstacle = _("The answer would go to the run that replaced this one.")
    several = len(waits.ordinary_tokens(checkpoint)) > 1
    return [
        _Button(name, {**here, "index": index}, token if several else "", obstacle)
        for index, token in enumerate(approve_tokens(checkpoint))
        for name in ("approve", "reject")
    ]


def _sorted_out(request: HttpRequest, offers: list[_Button]) -> Buttons:
    buttons, missing = [], dict[str, dict[str, None]]()
    for offer in offers:
        action, obstacle = ACTIONS[offer.name], offer.obstacle
        if not (obstacle or may(request, action.permission)):
            obstacle = _("You lack the permission %(name)s.") % {"name": action.permission}
        if obstacle:
            missing.setdefault(obstacle, {})[str(action.label)] = None
        else:
            fields = {**offer.fields, "key": new_key()}
            buttons.append({**offer._asdict(), "action": action, "fields": fields, "query": urlencode(fields)})
    return Buttons(buttons, [(reason, list(labels)) for reason, labels in missing.items()])


def initial(run: Run, query: QueryDict) -> dict[str, str]:
    """What fills in a form: the wait that its link names, or else the run's only wait of the kind."""
    waits, index = Checkpoint.objects.filter(run=run.pk, status="waiting").without_values(), 0
    if "position" in query:
        # Never another wait's token in place of one that has ended.
        link = presentation_forms.AnswerForm({"position": query["position"], "index": query.get("index", 0)})
        if not link.is_valid():
            return {"run": run.pk}
        waits, index = waits.filter(position=link.cleaned_data["position"]), link.cleaned_data["index"]
    signals = [presentation_waits.ordinary_tokens(each) for each in waits.filter(kind__in=["signal", "any"])[:2]]
    updates = [each.name for each in waits.filter(kind="update")[:2]]
    return {
        "run": run.pk,
        "token": dict(enumerate(signals[0])).get(index, "") if len(signals) == 1 else "",
        "name": updates[0] if len(updates) == 1 else "",
        "to": printable(query.get("to", "1")),
    }
