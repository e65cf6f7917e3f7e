"""Starting an ended run afresh, and signals that ask for it."""

import io

import pytest
from django.core.management import call_command
from django.db import transaction
from django.db.models import ProtectedError
from django.db.models.signals import post_delete

from django_durable import (
    ConfigError,
    Limit,
    RunConflictError,
    cancel,
    current_step,
    db,
    decide,
    forget,
    get_event,
    get_run,
    lifecycle,
    read_stream,
    retry,
    rewind,
    signal,
    signal_with_start,
    start,
    stats,
    workflow,
)
from django_durable.features.approvals.models import Exclusion, Vote
from django_durable.features.limits.models import LimitTicket
from django_durable.features.monitoring import attention
from django_durable.models import Approval, BufferedSignal, Run, SetAside
from django_durable.signals import routing
from tests.app.models import Mark
from tests.helpers.shorthand import job


def send(payload, input=None, **options):
    return signal_with_start("job", input, run_id="r", token="t", payload=payload, restart=True, **options)


def needing_attention():
    return [run.pk for run in attention.needing_attention(Run.objects.all(), db.now())]


def command(*arguments):
    out = io.StringIO()
    call_command("durable", *arguments, stdout=out)
    return out.getvalue()


def test_only_an_ended_run_is_restarted_and_it_keeps_nothing(durable):
    keys = []

    @workflow(limit=Limit("one", concurrency=1))
    def once(ctx, name: str):
        ctx.set_event(name, True)
        ctx.step(lambda: keys.append(current_step().idempotency_key))
        return name

    start(once, "first", run_id="r", restart=True)
    assert start(once, "ignored", run_id="r", restart=True).wait().result == "first"
    assert "already exists" in command("start", "once", '"ignored"', "--run-id", "r")
    again = start(once, "second", run_id="r", restart=True, priority=5)
    assert (again.status, again.result, again.priority, get_event("r", "first")) == ("pending", None, 5, None)
    assert again.wait().result == "second"
    assert "Started" in command("start", "once", '"third"', "--run-id", "r", "--restart")
    assert (again.wait().result, len(set(keys))) == ("third", 3)


def test_what_cannot_be_restarted_is_refused(durable):
    child = job(lambda ctx: ctx.start_child("quick", "k").run_id).wait().result
    with pytest.raises(RunConflictError, match="is a child"):
        start("quick", "k", run_id=child, restart=True)
    start("quick", "k", run_id="r").wait()
    with pytest.raises(RunConflictError, match="for workflow 'quick'"):
        send(1)
    with pytest.raises(ConfigError, match="Give a run_id"):
        start("job", restart=True)
    with pytest.raises(ConfigError, match="not a boolean"):
        start("job", run_id="r", restart="yes")
    assert not BufferedSignal.objects.filter(token="t").exists()


def test_a_signal_restarts_an_ended_run_unless_it_is_a_repeat(durable):
    workflow(name="job")(lambda ctx: ctx.wait_for_signal("t"))
    assert send(1, idempotency_key="a").wait().result == 1
    assert send(1, idempotency_key="a").status == "completed"
    assert send(2, idempotency_key="b").wait().result == 2


@pytest.mark.parametrize("is_routed", [False, True])
@pytest.mark.parametrize("in_branch", [False, True])
def test_signals_sent_during_the_last_step_restart_the_run_with_their_own_input(durable, is_routed, in_branch):
    seen = []

    def last(name, payload):
        seen.append((name, payload))
        if payload == 1:
            send(2, "second"), send(3, "third", queue="late")
            if is_routed:
                routing.route_all()

    @workflow(name="job")
    def take_one(ctx, name: str):
        payload = ctx.parallel([lambda: ctx.wait_for_signal("t")])[0] if in_branch else ctx.wait_for_signal("t")
        ctx.step(last, name, payload)

    send(1, "first")
    durable.drain()
    assert seen == [("first", 1), ("second", 2), ("third", 3)]
    assert (get_run("r").status, get_run("r").queue, needing_attention()) == ("completed", "late", [])
    assert not BufferedSignal.objects.exists()


def test_a_signal_taken_before_continue_as_new_counts(durable):
    @workflow(name="job")
    def two_parts(ctx, taken=None):
        return taken or ctx.continue_as_new(ctx.wait_for_signal("t"))

    send(1), send(2)
    assert get_run("r").wait().result == 2


def test_a_run_that_never_reads_the_token_does_not_loop_and_needs_attention(durable, admin_client):
    workflow(name="job")(lambda ctx: None)
    send(1)
    assert durable.drain() == 1
    assert (needing_attention(), stats()["left_signals_unread"]) == (["r"], 1)
    assert "without reading a signal on “t”" in command("list")
    assert "1 run has left a signal unread" in admin_client.get("/admin/django_durable/overview/").text
    durable.advance("2d")
    command("prune", "--older-than", "1d")
    assert needing_attention() == ["r"]
    admin_client.post(f"/admin/django_durable/bufferedsignal/{BufferedSignal.objects.get().pk}/delete/", {"post": "y"})
    assert needing_attention() == []


def test_a_failed_run_keeps_the_signal_until_it_is_retried(durable):
    outcomes = [RuntimeError("down"), "first", "second"]

    def work():
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    workflow(name="job")(lambda ctx: (ctx.wait_for_signal("t"), ctx.step(work)))
    send(1), send(2)
    assert (get_run("r").wait().status, BufferedSignal.objects.get().payload) == ("failed", 2)
    assert retry("r")
    assert get_run("r").wait().result == [2, "second"]


def test_a_cancelled_run_stays_cancelled_and_forgetting_it_takes_the_signal(durable):
    workflow(name="job")(lambda ctx: (ctx.wait_for_signal("t"), ctx.sleep("1h")))
    subject = Mark.objects.create()
    send(1, subject=subject), send(2, subject=subject)
    durable.drain()
    cancel("r")
    durable.drain()
    assert (get_run("r").status, needing_attention()) == ("cancelled", ["r"])
    forget(subject)
    assert not BufferedSignal.objects.exists()


def test_a_signal_does_not_start_a_run_about_a_subject_that_was_forgotten(durable):
    workflow(name="job")(lambda ctx: (ctx.wait_for_signal("t"), ctx.sleep("1h")))
    first, forgotten, last = (Mark.objects.create(pk=pk) for pk in (1, 2, 21))
    send(1, subject=first), send(2, subject=forgotten), send(3, subject=last)
    durable.drain()
    assert forget(forgotten) == 0
    durable.advance("1h")
    assert get_run("r").subject == last


def test_the_new_run_has_no_stream_vote_turn_or_offer_of_the_old_one(durable, admin_user):
    @workflow(name="job", limit=Limit("one", concurrency=1))
    def asks(ctx, name: str):
        ctx.step(lambda: current_step().emit(name))
        ctx.request_approval(name, quorum=2, exclude=[0])
        return [ctx.wait_for_signal("t"), ctx.wait_for_signal("t")]

    send("old", "first"), durable.drain()
    decide(Approval.objects.get().pk, admin_user, approved=True)
    rewind("r", 2), cancel("r")
    assert SetAside.objects.awaiting_redelivery().exists()
    send("a", "second"), durable.drain()
    assert ([chunk.data for chunk in read_stream("r")], Approval.objects.get().title) == (["second"], "second")
    assert (Vote.objects.count(), Exclusion.objects.count(), SetAside.objects.count()) == (0, 1, 0)
    signal("t", "b")
    assert (get_run("r").wait().result, LimitTicket.objects.count()) == (["a", "b"], 0)


@pytest.mark.parametrize("error", [ProtectedError("A row of the project's refers to it.", set()), RuntimeError("No.")])
def test_a_run_that_cannot_be_deleted_needs_attention_and_holds_up_no_other_signal(durable, request, caplog, error):
    def refuse(**kwargs):
        raise error

    post_delete.connect(refuse, Run)
    request.addfinalizer(lambda: post_delete.disconnect(refuse, Run))
    workflow(name="job")(lambda ctx: ctx.wait_for_signal("t"))
    other = start(workflow(name="other")(lambda ctx: ctx.parallel([lambda: ctx.wait_for_signal("u")])))
    send(1), send(2), durable.drain(), signal("u", 3)
    assert (other.wait().result, get_run("r").result, needing_attention()) == ([3], 1, ["r"])
    assert "Run 'r' could not be restarted" in caplog.text


def test_run_ended_is_never_sent_with_the_new_run(transactional_db, request):
    heard = []

    def listen(run, **kwargs):
        heard.append(run.status)

    lifecycle.run_ended.connect(listen)
    request.addfinalizer(lambda: lifecycle.run_ended.disconnect(listen))
    start("quick", "old", run_id="r")
    with transaction.atomic():
        cancel("r"), start("quick", "new", run_id="r", restart=True)
    assert "pending" not in heard
