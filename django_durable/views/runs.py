"""The routes under `runs`."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from django.http import HttpRequest, JsonResponse

from django_durable import bounds, instants
from django_durable.features.repairs import plans
from django_durable.features.repairs.types import Retry
from django_durable.features.updates import api as update_api
from django_durable.features.updates.tokens import update_token
from django_durable.names import check_name, could_be_stored
from django_durable.presentation import documents
from django_durable.presentation.http import access, bodies
from django_durable.presentation.http.routing import Refusal, refusal
from django_durable.presentation.masking import masked
from django_durable.runs import api as run_api
from django_durable.runs.run_model import Run
from django_durable.signals import api as signal_api
from django_durable.views.signals import idempotency_key, refuse_stray_slash

_PAGE = 100
_UNSET = object()


def index(request: HttpRequest) -> JsonResponse:
    access.require(request, "view_run")
    given = {name: request.GET[name] for name in request.GET if request.GET[name]}
    limit, cursor = str(given.pop("limit", _PAGE)), str(given.pop("cursor", ""))
    after = re.fullmatch(r"([0-9]{1,18}):(.+)", cursor, re.DOTALL)
    if given.keys() - {"status", "workflow", "parent"} or given.get("status", "pending") not in Run.Status.values:
        detail = f"Filter by workflow, parent or status, which is one of: {', '.join(Run.Status.values)}."
        raise Refusal(400, "invalid_argument", detail)
    if not (re.fullmatch("[0-9]{1,4}", limit) and 1 <= int(limit) <= 1000) or (cursor and not after):
        raise Refusal(400, "invalid_argument", "Give a limit from 1 to 1000, and a cursor as `next` has it.")
    found = Run.objects.without_values().newest_first()
    found = found.filter(**{name: check_name(value, name) for name, value in given.items()})
    if after:
        moment, run_id = int(after[1]), check_name(after[2], "cursor")
        found = found.filter(created_at__lte=moment).exclude(created_at=moment, id__gte=run_id)
    page = list(found[: int(limit) + 1])
    following = None
    if len(page) > int(limit):
        page.pop()
        query = request.GET.copy()
        query["cursor"] = f"{instants.from_datetime(page[-1].created_at)}:{page[-1].pk}"
        following = f"{request.path}?{query.urlencode()}"
    return JsonResponse({"runs": [documents.run_summary(run) for run in page], "next": following})


def create(request: HttpRequest) -> JsonResponse:
    user = access.require(request, "add_run")
    given = bodies.json_object(bodies.json_value(request), "The body", "workflow", "input", "run_id", "signal")
    workflow, run_id = check_name(given["workflow"], "workflow name"), given.get("run_id")
    existed = run_id is not None and Run.objects.filter(pk=check_name(run_id, "run id")).exists()
    if given.get("signal") is None:
        run = run_api.start(workflow, given.get("input"), run_id=run_id)
    else:
        # Tokens are global, so this could approve any other run.
        access.permit(user, "send_signal")
        signal = bodies.json_object(given["signal"], '"signal"', "token", "payload", "idempotency_key")
        if run_id is None:
            raise Refusal(400, "invalid_argument", 'A start with a "signal" needs a "run_id". Add one.')
        run = signal_api.signal_with_start(workflow, given.get("input"), run_id=run_id, **signal)
    # No input or result: the run may be someone else's, and reading it needs view_run.
    return JsonResponse(documents.run_summary(run), status=200 if existed else 201)


def read(request: HttpRequest, path: str) -> JsonResponse:
    user = access.require(request, "view_run")
    target = _target(path, [_Target(path, "run", ""), *_splits(path, "events")])
    if target.action == "run" and not (could_be_stored(path) and Run.objects.filter(pk=path).exists()):
        target = target._replace(run_id=path.removesuffix("/"))
    if target.action == "events":
        value = update_api.get_event(target.run_id, target.name, _UNSET)
        if value is _UNSET:
            raise Refusal(404, "event_not_found", f"The run has set no event {target.name!r}. Ask again later.")
        return JsonResponse({"key": target.name, "value": value})
    run = run_api.get_run(target.run_id)
    latest = run.checkpoints.order_by("-position")[:_PAGE]
    checkpoints = [documents.checkpoint_document(each) for each in reversed(latest)]
    return _without_secrets(user, {**documents.run_document(run), "checkpoints": checkpoints})


def _without_secrets(user: Any, document: dict[str, Any]) -> JsonResponse:
    """A webhook's URL lets its holder send signals, so it is only for those who may mint one."""
    response = JsonResponse(document)
    if not user.has_perm("django_durable.add_webhook"):
        response.content = masked(response.content.decode())
    return response


def change(request: HttpRequest, path: str) -> JsonResponse:
    user = access.authenticate(request)
    run_id, _, last = path.removesuffix("/").rpartition("/")
    whole = [_Target(run_id, last, "")] if run_id and last in ("cancel", "retry") else []
    target = _target(path, [*whole, *_splits(path, "updates")])
    access.permit(user, "send_signal" if target.action == "updates" else "change_run")
    body = bodies.json_value(request)
    if target.action == "updates":
        refuse_stray_slash(target.name, partial(update_token, target.run_id))
        result = update_api.update(target.run_id, target.name, body, idempotency_key=idempotency_key(request))
        if not result.accepted:
            return refusal(422, "rejected", result.reason or "", **result._asdict())
        return JsonResponse(result._asdict())
    if target.action == "retry":
        return _retry(target.run_id, body)
    return JsonResponse({"id": target.run_id, "cancelled": run_api.cancel(target.run_id, compensate=_compensate(body))})


def _retry(run_id: str, body: Any) -> JsonResponse:
    given = body or {}
    is_valid = isinstance(given, dict) and given.keys() <= {"force", "as_is"}
    if not is_valid or not all(isinstance(flag, bool) for flag in given.values()):
        raise Refusal(400, "invalid_argument", 'Send no body, {"force": true} or {"as_is": true}.')
    repair = Retry(**given)
    if repair.force and repair.as_is:
        raise Refusal(400, "invalid_argument", '"force" and "as_is" exclude each other. Send one of them.')
    plan = plans.apply(run_id, repair)
    reason = plan.refusal
    if reason and plan.needs_force:
        reason += ' Send {"force": true}, or {"as_is": true} if the code now handles it.'
    set_aside = [] if reason else plan.steps
    return JsonResponse({"id": run_id, "retried": not reason, "reason": reason or None, "set_aside": set_aside})


def _compensate(body: Any) -> bool:
    flag = bodies.json_object(body, "The body", "compensate")["compensate"] if body else False
    if not isinstance(flag, bool):
        raise Refusal(400, "invalid_argument", '"compensate" is not a boolean. Use true or false.')
    return flag


class _Target(NamedTuple):
    run_id: str
    action: str
    name: str


def _splits(path: str, action: str) -> Iterator[_Target]:
    for found in re.finditer(f"(?<=.)/{action}(?=/.)", path[: 2 * bounds.NAME_LENGTH], re.DOTALL):
        yield _Target(path[: found.start()], action, path[found.end() + 1 :])


def _target(path: str, readings: list[_Target]) -> _Target:
    """An id may itself contain "/events/" or "/updates/", so the runs that exist settle where it ends."""
    if not readings:
        raise Refusal(405, "method_not_allowed", "POST to this run's /cancel, /retry or /updates/<name>.")
    if len(readings) == 1:
        return readings[0]
    ids = [each.run_id for each in readings if could_be_stored(each.run_id)]
    known = set(Run.objects.filter(pk__in=ids).values_list("pk", flat=True))
    if len(known) > 1:
        raise Refusal(409, "ambiguous_path", f"{path!r} could mean more than one run. Use the admin or the command.")
    return next((each for each in readings if each.run_id in known), readings[-1])
