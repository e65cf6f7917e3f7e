"""Approvals, and wait_for_any."""

import threading
from contextlib import suppress
from decimal import Decimal

import pytest
from django import forms
from django.contrib.auth.models import AnonymousUser, Group
from django.core.exceptions import PermissionDenied, ValidationError
from django.utils import timezone

from django_durable import (
    ApprovalClosedError,
    ApprovalNotFoundError,
    ChildError,
    ConfigError,
    SignalTimeoutError,
    cancel,
    decide,
    get_run,
    retry,
    signal,
    start,
    tick,
    workflow,
)
from django_durable.models import Approval, BufferedSignal, Webhook
from tests.features.approvals.helpers import LimitForm, later
from tests.helpers.processes import in_thread


class PrefilledForm(forms.Form):
    reason = forms.CharField()
    days = forms.IntegerField(initial=14)
    when = forms.SplitDateTimeField()


class UploadForm(forms.Form):
    receipt = forms.FileField()


def test_the_run_gets_the_decision_with_who_made_it_and_when(durable, ask, admin_user):
    run, approval = ask(details={"amount": Decimal("1.50")}, form=LimitForm)
    assert approval.details == {"amount": "1.50"}
    assert approval.url == f"http://127.0.0.1:8000/admin/django_durable/approval/{approval.pk}/change/"
    team = Group.objects.create(name="finance")
    decision = decide(str(approval.pk), admin_user, approved=True, comment=" Fine ", data={"limit": 9, "team": team.pk})
    expected = {"approved": True, "user_id": admin_user.pk, "username": "admin", "comment": "Fine"}
    assert run.wait().result.items() >= {**expected, "data": {"limit": "9", "team": team.pk}}.items()
    assert decision.decided_at == timezone.now()


def test_whoever_matches_a_user_a_group_or_the_permission_may_decide(durable, ask, staff, admin_user):
    named, member, holder = staff("named"), staff("member"), staff("holder", "change_order")
    member.groups.create(name="finance")
    default, inactive = staff("default", "decide_approval"), staff("inactive", is_active=False)
    _, addressed = ask(users=[named.pk, inactive.pk], groups=["finance"], permission="shop.change_order")
    _, unaddressed = ask()
    inboxes = {
        **{user: {addressed} for user in (named, member, holder)},
        default: {unaddressed},
        admin_user: {addressed, unaddressed},
        inactive: set(),
        AnonymousUser(): set(),
    }
    assert {user: set(Approval.objects.open_for(user)) for user in inboxes} == inboxes
    for outsider in (default, inactive, AnonymousUser()):
        with pytest.raises(PermissionDenied):
            decide(addressed.pk, outsider, approved=True)
    assert decide(addressed.pk, member, approved=False).approved is False
    assert not Approval.objects.open_for(named).exists()


def test_a_form_error_leaves_it_open_and_a_rejection_needs_no_form(durable, ask, admin_user):
    run, approval = ask(form=LimitForm)
    for approved, data in [(True, None), (True, {"limit": 101}), (False, {"limit": "x"})]:
        with pytest.raises(ValidationError) as raised:
            decide(approval.pk, admin_user, approved=approved, data=data)
        assert "limit" in raised.value.message_dict
    decide(approval.pk, admin_user, approved=False)
    assert run.wait().result["data"] == {}


def test_a_rejection_is_not_held_up_by_fields_that_came_filled_in(durable, ask, admin_user):
    approval = ask(form=PrefilledForm)[1]
    untouched = {"reason": "", "days": "14", "when_0": "", "when_1": ""}
    assert decide(approval.pk, admin_user, approved=False, data=untouched).data == {"days": 14}


def test_a_decision_takes_a_user_and_not_a_key(durable, ask, admin_user):
    with pytest.raises(ConfigError, match="is not a user"):
        decide(ask()[1].pk, admin_user.pk, approved=True)


def test_an_operator_can_see_whom_it_is_addressed_to(durable, ask, admin_client):
    approval = ask(users=["7"], groups=["Finance"], permission="shop.chang_order")[1]
    assert (
        "group “Finance”, holders of shop.chang_order, user 7"
        in admin_client.get(approval.url, headers={"host": "testserver"}).text
    )


def test_a_second_decision_is_told_who_was_first(durable, ask, admin_user, staff):
    run, approval = ask()
    decide(approval.pk, staff("first", "decide_approval"), approved=False)
    with pytest.raises(ApprovalClosedError, match="already rejected by first"):
        decide(approval.pk, admin_user, approved=True)
    assert run.wait().result["approved"] is False
    assert not BufferedSignal.objects.exists()


def test_of_two_decisions_at_once_one_is_recorded(transactional_db, ask, admin_user):
    run, approval = ask()
    together = threading.Barrier(2)

    def try_to(approved):
        together.wait()
        with suppress(ApprovalClosedError):
            return decide(approval.pk, admin_user, approved=approved)

    results = [each.result() for each in [in_thread(try_to, True), in_thread(try_to, False)]]
    (winner,) = [decision for decision in results if decision is not None]
    tick()
    assert get_run(run.id).result["approved"] is winner.approved


def test_the_deadline_is_firm_although_no_worker_has_looked(durable, ask, admin_user):
    run, approval = ask(timeout="1d")
    with later("1d"):
        assert not Approval.objects.open_for(admin_user).exists()
        with pytest.raises(ApprovalClosedError, match="expired"):
            decide(approval.pk, admin_user, approved=True)
        assert run.wait().result == "closed"


def test_an_accepted_decision_wins_although_the_run_looks_after_the_deadline(durable, admin_user):
    @workflow
    def dawdles(ctx):
        approval = ctx.request_approval("Go?", timeout="1h")
        ctx.sleep("2h")
        return [approval.wait(timeout=0).approved, approval.wait().approved, approval.close().approved]

    run = start(dawdles)
    durable.advance("59m")
    decide(Approval.objects.get().pk, admin_user, approved=True)
    durable.advance("2h")
    assert run.wait().result == [True, True, True]


def test_a_reminder_loop_ends_when_the_approval_expires(durable):
    @workflow
    def reminds(ctx):
        approval, reminders = ctx.request_approval("Go?", timeout="3 days"), 0
        while True:
            try:
                approval.wait(timeout="1 day")
            except SignalTimeoutError:
                reminders += 1
            except ApprovalClosedError:
                return reminders

    run = start(reminds)
    durable.advance("3 days")
    assert (run.wait().result, Approval.objects.get().status) == (2, "expired")


def test_close_withdraws_it(durable, admin_user):
    @workflow
    def withdraws(ctx):
        approval = ctx.request_approval("Go?")
        assert approval.close() is None
        ctx.sleep("1h")
        approval.wait()

    run = start(withdraws)
    durable.drain()
    with pytest.raises(ApprovalClosedError, match="withdrawn"):
        decide(Approval.objects.get().pk, admin_user, approved=True)
    durable.advance("1h")
    assert run.wait().error.startswith("ApprovalClosedError")


def test_it_closes_when_its_run_is_cancelled(durable, ask, admin_user):
    run, approval = ask()
    cancel(run.id)
    with pytest.raises(ApprovalClosedError, match="run ended"):
        decide(approval.pk, admin_user, approved=True)


def test_it_closes_when_its_run_fails_and_opens_again_on_retry(durable, admin_user):
    @workflow
    def impatient(ctx):
        return ctx.request_approval("Go?").wait(timeout="1h").approved

    run = start(impatient)
    durable.advance("1h")
    assert not Approval.objects.open_for(admin_user).exists()
    retry(run.id)
    decide(Approval.objects.open_for(admin_user).get().pk, admin_user, approved=True)
    assert run.wait().result is True


@pytest.mark.parametrize(
    "options",
    [
        {"form": dict},
        {"users": [None]},
        {"permission": "no_label"},
        {"timeout": 30},
        {"details": {1}},
        {"groups": [1]},
        {"users": ["alice"]},
        {"form": UploadForm},
    ],
)
def test_a_bad_request_fails_the_run_and_opens_nothing(durable, ask, options):
    run, approval = ask(**options)
    assert (run.wait().status, approval) == ("failed", None)


def test_an_unknown_approval_is_named(db, admin_user):
    with pytest.raises(ApprovalNotFoundError, match="'nope'"):
        decide("nope", admin_user, approved=True)


@pytest.mark.parametrize("nap", [0, "1h"], ids=["while it waits", "before it waits"])
def test_wait_for_any_takes_sources_in_the_order_sent_and_leaves_the_others_open(durable, client, admin_user, nap):
    @workflow
    def gathers(ctx):
        child = ctx.start_child("awaits", "for-child")
        sources = {"token": "t", "hook": ctx.webhook(), "approval": ctx.request_approval("Go?"), "child": child}
        ctx.sleep(nap)
        got = []
        while sources:
            key, value = ctx.wait_for_any(sources)
            got.append([key, getattr(value, "approved", value)])
            del sources[key]
        return got

    run = start(gathers)
    durable.drain()
    signal("for-child", "done")
    durable.drain()
    client.post(Webhook.objects.get().url, "1", content_type="application/json")
    signal("t", 2), signal("t", 3)
    decide(Approval.objects.get().pk, admin_user, approved=False)
    durable.advance("1h")
    assert run.wait().result == [["child", "done"], ["hook", 1], ["token", 2], ["approval", False]]
    assert [each.payload for each in BufferedSignal.objects.all()] == [3]


def test_wait_for_any_raises_what_the_handle_would_and_has_a_deadline(durable):
    @workflow(name="watches_several")
    def watches(ctx):
        with pytest.raises(SignalTimeoutError):
            ctx.wait_for_any({"a": "a", "b": "b"}, timeout="1h")
        with pytest.raises(ApprovalClosedError):
            ctx.wait_for_any({"a": "a", "approval": ctx.request_approval("Go?", timeout="1h")})
        with pytest.raises(ChildError):
            ctx.wait_for_any({"a": "a", "child": ctx.start_child("naps", "no duration")})

    run = start(watches)
    durable.advance("2h")
    assert (run.wait().status, run.waiters.count()) == ("completed", 0)
