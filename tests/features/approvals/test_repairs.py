"""Votes and escalations when their run is checked, rewound, forgotten or pruned."""

import pytest
from django.core.management import CommandError, call_command

from django_durable import (
    SignalTimeoutError,
    cancel,
    decide,
    forget,
    get_run,
    rewind,
    signal,
    start,
    withdraw,
    workflow,
)
from django_durable.features.approvals.models import Exclusion, Vote
from django_durable.models import Approval, Approver, BufferedSignal, Checkpoint, Run
from tests.features.approvals.helpers import approve, later
from tests.helpers.shorthand import job


def two_of_three(ctx, keys):
    approval = ctx.request_approval("Go?", users=keys[:2], quorum=2, exclude=[0], timeout="9d")
    try:
        decision = approval.wait(timeout="1d")
    except SignalTimeoutError:
        approval.escalate(users=keys)
        decision = approval.wait()
    return [each.username for each in decision.votes]


async def two_of_three_async(ctx, keys):
    approval = await ctx.request_approval("Go?", users=keys[:2], quorum=2, exclude=[0], timeout="9d")
    try:
        decision = await approval.wait(timeout="1d")
    except SignalTimeoutError:
        await approval.escalate(users=keys)
        decision = await approval.wait()
    return [each.username for each in decision.votes]


@pytest.fixture(params=[two_of_three, two_of_three_async], ids=["sync", "async"])
def escalated(request, durable, board):
    """Its history is the request, a wait that timed out, the escalation and an open wait. Ann has voted."""
    run = start(workflow(name="job")(request.param), [each.pk for each in board], subject=board[0])
    durable.advance("1d")
    approve(Approval.objects.get(), board[0])
    return run, Approval.objects.get()


def inboxes(board):
    return [Approval.objects.open_for(each).count() for each in board]


@pytest.mark.parametrize(("to", "may_vote"), [(2, [1, 1, 0]), (3, [1, 1, 0]), (4, [1, 1, 1])])
def test_a_rewind_to_before_the_decision_needs_a_whole_new_quorum(durable, escalated, board, to, may_vote):
    (run, approval), (ann, bob, cy) = escalated, board
    approve(approval, cy)
    assert run.wait().result == ["ann", "cy"]
    rewind(run.id, to)
    assert inboxes(board) == may_vote
    durable.advance("1d")
    approve(approval, cy)
    assert (durable.drain(), inboxes(board)) == (0, [1, 1, 0])
    approve(approval, bob)
    assert (run.wait().result, approval.vote_of(ann)) == (["cy", "bob"], None)


def test_a_rewind_of_a_wait_that_is_still_open_keeps_the_votes_so_far(durable, escalated, board):
    run, approval = escalated
    rewind(run.id, 4)
    approve(approval, board[1])
    assert run.wait().result == ["ann", "bob"]


@pytest.mark.parametrize("approved", [True, False])
@pytest.mark.parametrize("quorum", [2, 3])
def test_a_vote_goes_with_the_escalation_that_allowed_it(durable, board, quorum, approved):
    ann, bob, cy = board

    def body(ctx):
        approval = ctx.request_approval("Go?", users=[ann.pk, bob.pk], quorum=quorum)
        if ctx.wait_for_signal("escalate?"):
            approval.escalate(users=[cy.pk])
            ctx.sleep("1h")
        return approval.wait().approved

    run = job(body)
    signal("escalate?", True), durable.drain()
    approval = Approval.objects.get()
    approve(approval, ann), decide(approval.pk, cy, approved=approved)
    rewind(run.id, 2, redeliver=False), signal("escalate?", False), durable.drain()
    assert ([each.username for each in Vote.objects.all()], inboxes(board)) == (["ann"], [0, 1, 0])
    approve(approval, bob), durable.drain()
    assert get_run(run.id).result == (True if quorum == 2 else None)


def test_a_rejection_by_another_outlasts_an_escalation(durable, board):
    def body(ctx):
        approval = ctx.request_approval("Go?", users=[board[0].pk], quorum=2)
        approval.escalate(users=[board[2].pk]), ctx.sleep("1h")
        return approval.wait().approved

    run = job(body)
    durable.drain()
    approve(approval := Approval.objects.get(), board[2]), decide(approval.pk, board[0], approved=False)
    rewind(run.id, 2), durable.advance("1h")
    assert get_run(run.id).result is False


def test_a_rewind_to_the_request_asks_anew_and_the_old_votes_do_not_count(durable, escalated, board):
    run, old = escalated
    rewind(run.id, 1)
    durable.drain()
    new = Approval.objects.open().get()
    assert new != old and inboxes(board) == [1, 1, 0]
    approve(new, board[1]), approve(new, board[0])
    assert run.wait().result == ["bob", "ann"]


def test_a_rewind_to_after_the_decision_keeps_its_votes(durable, board):
    def body(ctx):
        approval = ctx.request_approval("Go?", quorum=2)
        approval.wait(), ctx.now()
        return [each.username for each in approval.wait().votes]

    run = job(body)
    durable.drain()
    approve(Approval.objects.get(), board[0]), approve(Approval.objects.get(), board[1])
    run.wait(), rewind(run.id, 3)
    assert (run.wait().result, Vote.objects.count()) == (["ann", "bob"], 2)


@pytest.mark.parametrize("how", ["forget", "prune"])
def test_votes_and_exclusions_go_with_their_run(durable, escalated, board, how):
    run, approval = escalated
    call_command("durable", "prune", "--older-than", "1s")
    assert Vote.objects.exists() and Exclusion.objects.exists()
    if how == "forget":
        assert forget(board[0]) == 1
    else:
        cancel(run.id), withdraw(approval.pk), durable.advance("2d")
        call_command("durable", "prune", "--older-than", "1d")
    assert not any(each.objects.exists() for each in (Approval, Approver, Vote, Exclusion, BufferedSignal))


def test_a_vote_outlives_its_voter(durable, escalated, board):
    run, approval = escalated
    board[0].delete()
    decide(approval.pk, board[1], approved=False)
    assert run.wait().result == ["ann", "bob"]


def test_check_changes_nothing_and_finds_an_escalation_that_was_taken_out(durable, board, redeploy, capsys):
    def stored():
        return [list(each.objects.order_by("pk").values()) for each in (Run, Checkpoint, Approval, Approver, Vote)]

    def asks(ctx, escalates=True):
        approval = ctx.request_approval("Go?", quorum=2)
        ctx.sleep("1h")
        if escalates:
            approval.escalate(groups=["directors"])
        approval.wait()

    start(deployed := workflow(name="job")(lambda ctx: asks(ctx)))
    durable.advance("1h")
    approve(Approval.objects.get(), board[0])
    start(deployed)
    durable.drain()
    # The second is due, and its next call is the escalation.
    before = stored()
    with later("1h"):
        call_command("durable", "check")
    redeploy(deployed)
    workflow(name="job")(lambda ctx: asks(ctx, escalates=False))
    with pytest.raises(CommandError):
        call_command("durable", "check")
    assert "it recorded escalation" in capsys.readouterr().out and stored() == before
