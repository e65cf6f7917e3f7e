"""Decides which action buttons a run's page shows, and gives the reason for each one that is missing."""

from typing import Any, NamedTuple
from urllib.parse import urlencode

from django.http import HttpRequest, QueryDict
from django.utils.translation import gettext as _

from django_durable.admin.actions import ACTIONS, ON_CHECKPOINTS, approve_tokens
from django_durable.errors import printable
from django_durable.features.repairs.admin import run_actions
from django_durable.presentation import waits
from django_durable.presentation.admin import forms
from django_durable.presentation.admin.action_view import new_key
from django_durable.presentation.admin.base import may
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.run_model import Run

# At most this many of a wait's tokens get buttons in the timeline. Any other token can be typed into the forms.
_MAX_TOKENS = 5
# At most this many buttons stand at the top of the page. The other actions go into a menu.
_MAX_LIKELY = 2


class _Candidate(NamedTuple):
    """A candidate for a button. It is shown if its precondition holds and the user has the permission."""

    name: str
    # The form fields that identify the checkpoint, and the index of one of its tokens.
    fields: dict[str, int]
    # The token to add to the label, if the wait has several.
    token: str = ""
    # Why the action is unavailable, or "".
    reason: str = ""


class Buttons(NamedTuple):
    """The buttons to show, and the actions that are unavailable."""

    buttons: list[dict[str, Any]]
    # Each reason, with the labels of the actions that are unavailable because of it.
    missing: list[tuple[str, list[str]]]


class RunButtons(NamedTuple):
    """The actions at the top of a run's page: the likely ones, and the others, which go into a menu."""

    likely: list[dict[str, Any]]
    others: list[dict[str, Any]]
    missing: list[tuple[str, list[str]]]


def sole_open(run: Run) -> Checkpoint | None:
    """Return the run's open checkpoint if it has exactly one, and otherwise None."""
    found = list(Checkpoint.objects.filter(run=run.pk).open().without_values()[:2])
    return found[0] if len(found) == 1 else None


def for_run(request: HttpRequest, run: Run, sole: Checkpoint | None, now: int, *, doubts_retry: bool) -> RunButtons:
    """Return the buttons for the top of the run's page. They include those of its only open checkpoint, `sole`."""
    candidates = _one_click_candidates(run, sole, now) if sole else []
    candidates += [
        _Candidate(name, {}, reason=each.precondition(run))
        for name, each in ACTIONS.items()
        if name not in ON_CHECKPOINTS
    ]
    buttons, missing = _to_buttons(request, candidates)
    names = _likely_actions(run, sole, doubts_retry)
    # Of a wait with several tokens to approve, only the first stands out.
    first_buttons = {button["name"]: button for button in reversed(buttons)}
    likely = [first_buttons[name] for name in names if name in first_buttons][:_MAX_LIKELY]
    return RunButtons(likely, [button for button in buttons if button not in likely], missing)


def _likely_actions(run: Run, sole: Checkpoint | None, doubts_retry: bool) -> list[str]:
    """Return the actions that an operator has most likely come for, best first. Some may be unavailable."""
    if run.status == "failed":
        return ["rewind", "retry", "dismiss"] if doubts_retry else ["retry", "dismiss", "rewind"]
    names = ["retry", "dismiss", "wake"]
    if sole is None or run.status == "blocked":
        return names
    if approve_tokens(sole):
        return ["approve", "reject", *names]
    if sole.kind == "update":
        return [*names, "update"]
    return [*names, "signal"] if waits.ordinary_tokens(sole) and not sole.replaced_by else names


def for_checkpoint(request: HttpRequest, run: Run, checkpoint: Checkpoint, now: int) -> Buttons:
    """Return the buttons for an open checkpoint's row in the timeline."""
    # A signal on a replaced wait's token would go to the other run. Its row says so.
    if run.has_ended or checkpoint.replaced_by:
        return Buttons([], [])
    # Each token has two of these: approve and reject.
    candidates = _one_click_candidates(run, checkpoint, now)[: 2 * _MAX_TOKENS]
    position_field = {"position": checkpoint.position}
    tokens = waits.ordinary_tokens(checkpoint)
    for index, token in enumerate(tokens[:_MAX_TOKENS]):
        label = token if len(tokens) > 1 else ""
        candidates += [_Candidate(name, {**position_field, "index": index}, label) for name in ("signal", "mint")]
    if checkpoint.kind == "update":
        candidates.append(_Candidate("update", position_field))
    # Leave out what the user may not do. The top of the page lists the missing permissions once.
    return _to_buttons(request, [each for each in candidates if may(request, ACTIONS[each.name].permission)])


def _one_click_candidates(run: Run, checkpoint: Checkpoint, now: int) -> list[_Candidate]:
    """Return the candidates that act on a checkpoint without a form: wake, or approve and reject."""
    position_field = {"position": checkpoint.position}
    if checkpoint.status != "waiting":
        return [_Candidate("wake", position_field, reason=run_actions.why_not_wakeable(run, checkpoint, now))]
    # A branch goes on waiting while another one's step keeps the run running.
    is_listening = run.status == "suspended" or (run.status == "running" and checkpoint.seen is not None)
    reason = "" if is_listening else _("The run is %(status)s, and cannot take an answer.") % {"status": run.status}
    if checkpoint.replaced_by:
        reason = _("The answer would go to the run that replaced this one.")
    several = len(waits.ordinary_tokens(checkpoint)) > 1
    return [
        _Candidate(name, {**position_field, "index": index}, token if several else "", reason)
        for index, token in enumerate(approve_tokens(checkpoint))
        for name in ("approve", "reject")
    ]


def _to_buttons(request: HttpRequest, candidates: list[_Candidate]) -> Buttons:
    """Divide the candidates into buttons, each with a new submission key, and unavailable actions."""
    buttons = []
    # The inner dicts are ordered sets of labels.
    missing: dict[str, dict[str, None]] = {}
    for candidate in candidates:
        action = ACTIONS[candidate.name]
        reason = candidate.reason
        if not (reason or may(request, action.permission)):
            reason = _("You lack the permission %(name)s.") % {"name": action.permission}
        if reason:
            missing.setdefault(reason, {})[str(action.label)] = None
        else:
            fields = {**candidate.fields, "key": new_key()}
            buttons.append({**candidate._asdict(), "action": action, "fields": fields, "query": urlencode(fields)})
    return Buttons(buttons, [(reason, list(labels)) for reason, labels in missing.items()])


def initial(run: Run, query: QueryDict) -> dict[str, str]:
    """Return the initial values of an action's form.

    They come from the wait that the link names, or else from the run's only wait for a signal or an update.
    """
    waiting = Checkpoint.objects.filter(run=run.pk, status="waiting").without_values()
    index = 0
    if "position" in query:
        # If the named wait has ended, fill in no token rather than another wait's.
        link = forms.AnswerForm({"position": query["position"], "index": query.get("index", 0)})
        if not link.is_valid():
            return {"run": run.pk}
        waiting = waiting.filter(position=link.cleaned_data["position"])
        index = link.cleaned_data["index"]
    signals = [waits.ordinary_tokens(each) for each in waiting.filter(kind__in=["signal", "any"])[:2]]
    updates = [each.name for each in waiting.filter(kind="update")[:2]]
    return {
        "run": run.pk,
        "token": dict(enumerate(signals[0])).get(index, "") if len(signals) == 1 else "",
        "name": updates[0] if len(updates) == 1 else "",
        "to": printable(query.get("to", "1")),
    }
