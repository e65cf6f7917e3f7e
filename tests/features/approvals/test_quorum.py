"""Quorums, exclusions, escalation and withdrawal."""

from unittest.mock import Mock

import pytest
from asgiref.sync import async_to_sync
from django.core.exceptions import PermissionDenied
from django.db import OperationalError, connection, transaction

from django_durable import (
    AlreadyVotedError,
    ApprovalClosedError,
    ApprovalNotFoundError,
    Decision,
    SignalTimeoutError,
    awithdraw,
    bounds,
    db,
    decide,
    get_run,
    retry,
    tick,
    withdraw,
)
from django_durable.models import Approval, BufferedSignal, Checkpoint, Run, SignalWaiter
from tests.features.approvals.helpers import LimitForm, approve, later
from tests.helpers.processes import PATIENCE, in_thread, open_transaction
from tests.helpers.races import overlap
from tests.helpers.shorthand import job


def voters(run):
    tick()
    result = get_run(run.id).result
    return result if result == "closed" else [(each["username"], each["approved"]) for each in result["votes"]]


def test_it_is_approved_by_a_quorum_of_different_people_and_keeps_each_vote(durable, ask, board):
    ann, bob, cy = board
    run, approval = ask(quorum=2, form=LimitForm)
    vote = approve(approval, bob, comment="Fine", data={"limit": 1})
    assert (vote.approved, vote.username, vote.comment) == (True, "bob", "Fine")
    for approved in (True, False):
        with pytest.raises(AlreadyVotedError, match="waiting for others"):
            decide(approval.pk, bob, approved=approved)
    assert durable.drain() == 0
    assert [Approval.objects.open_for(each).count() for each in board] == [1, 0, 1]
    approve(approval, ann, data={"limit": 2})
    result = run.wait().result
    assert (result["approved"], result["username"]) == (True, "ann")
    said = [(each["user_id"], each["comment"], each["data"]["limit"]) for each in result["votes"]]
    assert said == [(bob.pk, "Fine", "1"), (ann.pk, "", "2")]
    for user, error in [(cy, ApprovalClosedError), (ann, AlreadyVotedError)]:
        with pytest.raises(ApprovalClosedError, match="already approved by bob and ann") as raised:
            approve(approval, user)
        assert raised.type is error


def test_the_first_rejection_rejects_it(durable, ask, board):
    run, approval = ask(quorum=3)
    approve(approval, board[0]), decide(approval.pk, board[1], approved=False)
    assert (voters(run), run.wait().result["approved"]) == ([("ann", True), ("bob", False)], False)


def test_a_superuser_is_one_vote_and_none_if_excluded(durable, ask, admin_user, board):
    _, counted = ask(quorum=2)
    approve(counted, admin_user)
    assert Approval.objects.open().count() == 1
    _, barred = ask(users=[admin_user.pk, board[0].pk], exclude=[str(admin_user.pk), admin_user, board[0].pk])
    for user in (admin_user, board[0]):
        assert barred not in Approval.objects.open_for(user)
        for approved in (True, False):
            with pytest.raises(PermissionDenied):
                decide(barred.pk, user, approved=approved)


@pytest.mark.parametrize(
    "options",
    [
        *({"quorum": each} for each in (0, True, "2", 1.5, None, bounds.QUORUM + 1)),
        *({"exclude": each} for each in (None, ["ann"], range(bounds.APPROVERS + 1))),
    ],
    ids=str,
)
def test_a_bad_quorum_or_exclusion_is_named_and_opens_nothing(durable, ask, options):
    run, approval = ask(**options)
    assert run.wait().error.startswith(f"ConfigError: {next(iter(options))}=") and approval is None


def test_a_decision_is_built_as_released_and_passes_through_annotations(durable, board):
    def echo(decision: Decision) -> Decision:
        return decision

    def body(ctx):
        decision = ctx.step(echo, ctx.request_approval("Go?").wait())
        ctx.sleep("1s")
        released = Decision(True, board[0].pk, "ann", "", {}, decision.decided_at)
        return decision == released and decision.votes == (released,) and released.votes == ()

    run = job(body)
    durable.drain()
    approve(Approval.objects.get(), board[0])
    durable.advance("1s")
    assert run.wait().result is True


def escalates(ctx, who):
    approval = ctx.request_approval("Go?", users=who["first"], quorum=2, exclude=who["barred"])
    try:
        approval.wait(timeout="1d")
    except SignalTimeoutError:
        approval.escalate(users=[*who["first"], *who["barred"]], groups="directors")
    return [approval.site_url, *(each.username for each in approval.wait().votes)]


async def escalates_async(ctx, who):
    approval = await ctx.request_approval("Go?", users=who["first"], quorum=2, exclude=who["barred"])
    try:
        await approval.wait(timeout="1d")
    except SignalTimeoutError:
        await approval.escalate(users=[*who["first"], *who["barred"]], groups="directors")
    return [approval.site_url, *(each.username for each in (await approval.wait()).votes)]


@pytest.mark.parametrize("body", [escalates, escalates_async])
def test_escalation_adds_approvers_once_and_keeps_votes_and_exclusions(durable, board, body):
    ann, bob, cy = board
    bob.groups.create(name="directors")
    run = job(body, {"first": [ann.pk], "barred": [cy.pk]})
    durable.advance("23h")
    approval = Approval.objects.get()
    approve(approval, ann)
    assert not Approval.objects.open_for(bob).exists()
    durable.advance("1h")
    assert [Approval.objects.open_for(each).count() for each in board] == [0, 1, 0]
    approve(approval, bob)
    assert (run.wait().result, approval.approvers.count()) == ([approval.site_url, "ann", "bob"], 3)


def test_escalating_to_nobody_is_refused(durable):
    assert "was given nobody" in job(lambda ctx: ctx.request_approval("Go?").escalate(users=[])).wait().error


def test_withdraw_closes_it_with_no_worker_and_joins_the_callers_transaction(durable, ask, board):
    run, approval = ask(quorum=2)
    with transaction.atomic():
        withdraw(approval.pk)
        transaction.set_rollback(True)
    approve(approval, board[0])
    assert async_to_sync(awithdraw)(str(approval.pk)) is True
    with pytest.raises(ApprovalClosedError, match="withdrawn"):
        approve(approval, board[1])
    assert withdraw(approval.pk) is True
    assert (voters(run), BufferedSignal.objects.count()) == ("closed", 0)


def test_withdraw_is_false_after_a_decision_and_leaves_an_expiry_as_it_is(durable, ask, board):
    (run, decided), (_, expiring) = ask(), ask(timeout="1h")
    approve(decided, board[0])
    assert (withdraw(decided.pk), voters(run)) == (False, [("ann", True)])
    with later("1h"):
        assert withdraw(expiring.pk) is True
        tick()
    assert Approval.objects.get(pk=expiring.pk).status == "expired"
    with pytest.raises(ApprovalNotFoundError):
        withdraw("nope")


@pytest.mark.parametrize("nap", [0, "1h"], ids=["while it waits", "before it waits"])
def test_a_withdrawal_reaches_a_task_of_an_async_workflow(durable, nap):
    async def body(ctx):
        approval = await ctx.request_approval("Go?")
        await ctx.sleep(nap)
        await ctx.race({"decision": approval.wait, "never": lambda: ctx.sleep("9d")})

    run = job(body)
    durable.drain()
    withdraw(Approval.objects.get().pk)
    durable.advance("1h")
    assert run.wait().error.startswith("ApprovalClosedError: The approval was withdrawn")


@pytest.mark.parametrize("withdrawn", [False, True])
def test_a_retry_keeps_the_votes_and_does_not_undo_a_withdrawal(durable, board, withdrawn):
    run = job(lambda ctx: len(ctx.request_approval("Go?", quorum=2).wait(timeout="1h").votes))
    durable.drain()
    approval = Approval.objects.get()
    approve(approval, board[0])
    durable.advance("1h")
    assert not withdrawn or withdraw(approval.pk)
    assert retry(run.id)
    if withdrawn:
        assert "was withdrawn" in run.wait().error
    else:
        approve(approval, board[1])
        assert run.wait().result == 2


@pytest.fixture
def one_short(transactional_db, ask, board):
    run, approval = ask(quorum=2, timeout="1h")
    approve(approval, board[0])
    return run, approval


def test_a_last_vote_that_is_first_beats_a_withdrawal(one_short, board):
    run, approval = one_short
    _, withdrawn = overlap(lambda: approve(approval, board[1]), lambda: withdraw(approval.pk))
    assert (withdrawn, voters(run)) == (False, [("ann", True), ("bob", True)])


def test_a_withdrawal_that_is_first_beats_a_last_vote(one_short, board):
    run, approval = one_short
    withdrawn, vote = overlap(lambda: withdraw(approval.pk), lambda: approve(approval, board[1]))
    assert (withdrawn, type(vote), voters(run), approval.votes.count()) == (True, ApprovalClosedError, "closed", 1)


@pytest.mark.parametrize("approved", [True, False])
def test_of_two_last_votes_only_the_first_counts(one_short, board, approved):
    run, approval = one_short
    _, late = overlap(lambda: decide(approval.pk, board[1], approved=approved), lambda: approve(approval, board[2]))
    assert (type(late), voters(run)) == (ApprovalClosedError, [("ann", True), ("bob", approved)])
    assert (approval.votes.count(), BufferedSignal.objects.count()) == (2, 0)


def test_two_first_votes_at_once_make_a_quorum_unless_they_are_one_persons(transactional_db, ask, board):
    ann, bob, _ = board
    (run, shared), (_, doubled) = ask(quorum=2), ask(quorum=2)
    overlap(lambda: approve(shared, ann), lambda: approve(shared, bob))
    _, again = overlap(lambda: approve(doubled, ann), lambda: approve(doubled, ann))
    assert voters(run) == [("ann", True), ("bob", True)]
    assert (type(again), Approval.objects.open().get()) == (AlreadyVotedError, doubled)


def test_under_repeatable_read_a_vote_cannot_overlook_another(postgres_only, transactional_db, ask, board):
    approval = ask(quorum=2)[1]

    def from_a_snapshot():
        with transaction.atomic():
            connection.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            approve(approval, board[1])

    assert isinstance(overlap(lambda: approve(approval, board[0]), from_a_snapshot)[1], OperationalError)


def deadline_now(approval):
    """Bring the stored deadline forward, since no test can move the server's clock."""
    moment = db.now()
    Approval.objects.update(expires_at=moment)
    Checkpoint.objects.filter(kind="approval").update(result=[str(approval.pk), moment])
    Checkpoint.objects.filter(kind="decision").update(wake_at=moment)
    SignalWaiter.objects.update(deadline=moment)
    Run.objects.update(due_at=moment)
    return moment


def test_a_vote_in_time_wins_although_it_commits_after_the_deadline(one_short, board, monkeypatch):
    run, approval = one_short
    deadline = deadline_now(approval)
    # The vote reads the clock a moment before the deadline. All that it does then comes after.
    monkeypatch.setattr("django_durable.features.approvals.api.db", Mock(wraps=db, now=lambda: deadline - 1))
    with open_transaction(lambda: approve(approval, board[1])):
        worker = in_thread(tick)
        if connection.vendor == "postgresql":
            assert worker.result(PATIENCE) == 0
    worker.result(PATIENCE)
    assert voters(run) == [("ann", True), ("bob", True)]


def test_a_vote_that_waits_for_the_lock_until_after_the_deadline_is_refused(one_short, board):
    run, approval = one_short
    _, late = overlap(lambda: deadline_now(approval), lambda: approve(approval, board[1]))
    assert ("expired" in str(late), voters(run), approval.votes.count()) == (True, "closed", 1)
