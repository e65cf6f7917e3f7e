"""A deadline for a whole run."""

import asyncio
import time
from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone

from django_durable import (
    ChildError,
    ConfigError,
    DeadlineError,
    cancel,
    create_workflow,
    current_step,
    db,
    decide,
    get_run,
    lifecycle,
    pause,
    resume,
    retry,
    rewind,
    schedule,
    signal,
    signal_with_start,
    start,
    step,
    tick,
    workflow,
)
from django_durable.features.deadlines import expiry
from django_durable.models import Approval, Checkpoint, Run, SignalWaiter
from tests.app.flows.worker import mark
from tests.helpers.admin import listed, page_of, text_of
from tests.helpers.processes import PATIENCE, eventually, open_transaction
from tests.helpers.shorthand import marks
from tests.worker.helpers import running


def timed(fn, **options):
    return workflow(name="job", deadline="2h")(fn).using(**options).start()


def status(run):
    return get_run(run.id).status


def has_expired(run):
    found = get_run(run.id)
    return found.status == "failed" and found.error.startswith("DeadlineError: ")


def waits(ctx):
    return ctx.wait_for_signal("go")


def books(ctx):
    for name in ("flight", "hotel"):
        ctx.step(mark, name)
        ctx.compensate(mark, f"no {name}")
    try:
        ctx.wait_for_signal("go")
    except Exception:
        ctx.step(mark, "caught")


def books_in_branches(ctx):
    ctx.parallel([lambda: books(ctx), lambda: ctx.sleep("1 day")])


async def books_awaiting(ctx):
    for name in ("flight", "hotel"):
        await ctx.step(mark, name)
        ctx.compensate(mark, f"no {name}")
    await asyncio.gather(ctx.wait_for_signal("go"), ctx.sleep("1 day"))


@pytest.mark.parametrize(("fn", "undone"), [(waits, 0), (books, 2), (books_in_branches, 2), (books_awaiting, 2)])
def test_a_run_fails_at_its_deadline_after_its_undo_steps(
    durable, caplog, django_capture_on_commit_callbacks, fn, undone
):
    ended = []

    def note(run, **kwargs):
        ended.append(run.status)

    lifecycle.run_ended.connect(note)
    run = timed(fn)
    assert run.deadline_at == run.created_at + timedelta(hours=2)
    durable.advance("119m")
    assert status(run) == "suspended"
    with django_capture_on_commit_callbacks(execute=True):
        durable.advance("1 week")
    assert has_expired(run) and get_run(run.id).ended_at == run.deadline_at
    assert marks()[2:] == ["no hotel", "no flight"][:undone]
    assert ended == ["failed"] and not SignalWaiter.objects.exists()
    assert [each.exc_info[0] for each in caplog.records if each.levelname == "ERROR"] == [DeadlineError]


def test_a_run_that_ends_in_time_is_left_alone(durable):
    run = timed(waits)
    durable.advance("1h"), signal("go", 1), durable.advance("1 day")
    assert status(run) == "completed"


def test_every_way_to_start_takes_a_deadline(durable):
    flow = workflow(name="job", deadline="2h")(waits)
    now = timezone.now()
    hour = timedelta(hours=1)
    schedule("timed", flow, every="1 day")
    runs = [
        start(flow, deadline="1h"),
        flow.using(deadline=now + 3 * hour).start(),
        signal_with_start(flow, run_id="signalled", token="other", deadline=4 * hour),
        start(flow, delay="3h"),
        start(create_workflow("built", deadline="6h").sleep("nap", "1 day")),
        start("quick"),
    ]
    assert [each.deadline_at and (each.deadline_at - now) / hour for each in runs] == [1, 3, 4, 5, 6, None]
    durable.advance("27h")
    assert all(map(has_expired, [*runs[:5], Run.objects.get(pk__startswith="timed@")]))


@pytest.mark.parametrize("given", [0, "0s", 5, "-1h", "soon", True, "200 years"])
def test_a_bad_deadline_is_refused(durable, given):
    with pytest.raises(ConfigError):
        workflow(name="job", deadline=given)(waits)
    with pytest.raises(ConfigError):
        start("quick", deadline=given)


def test_a_moment_is_for_a_start_and_one_in_the_past_runs_no_step(durable):
    past = timezone.now() - timedelta(days=1)
    with pytest.raises(ConfigError):
        workflow(name="job", deadline=past)(waits)
    run = start("quick", deadline=past)
    durable.drain()
    assert has_expired(run) and marks() == []
    assert retry(run.id) and get_run(run.id).deadline_at is None


@pytest.mark.parametrize("more", [0, 1])
def test_a_pass_does_not_go_on_after_a_step_that_overran_the_deadline(durable, more):
    def slow():
        time_machine.traveller_stack[-1].shift(timedelta(hours=3))

    run = timed(lambda ctx: [ctx.step(slow), ctx.compensate(mark, "undone"), more and ctx.step(mark, "late")])
    durable.drain()
    assert has_expired(run) and marks() == ["undone"]


def test_a_parent_hears_that_its_child_missed_its_deadline(durable):
    child = workflow(name="child", deadline="1h")(books)

    def parent(ctx):
        try:
            ctx.start_child(child).wait()
        except ChildError as error:
            return [error.status, error.error]

    run = timed(parent)
    durable.advance("1 day")
    assert get_run(run.id).result == ["failed", "DeadlineError: The run did not end by its deadline."]


def test_a_child_that_a_map_holds_back_gets_its_whole_time(durable):
    child = workflow(name="child", deadline="20m")(lambda ctx, minutes: ctx.sleep(f"{minutes}m"))
    run = timed(
        lambda ctx: [bool(each) for each in ctx.map(child, [15, 15, 25], concurrency=1, return_exceptions=True)]
    )
    durable.advance("50m")
    assert get_run(run.id).result == [False, False, True]


@pytest.mark.parametrize("branched", [False, True])
@pytest.mark.parametrize("call", ["child", "map", "approval", "sleep", "signal", "backoff"])
def test_a_retry_goes_on_from_where_the_deadline_stopped_it_with_the_same_time_again(
    durable, admin_user, call, branched
):
    child = workflow(name="child")(lambda ctx, value: ctx.sleep("150m") or value)

    @step(retries=1, backoff="1 day")
    def flaky():
        return 1 / (timezone.now() > began)

    calls = {
        "child": lambda ctx: ctx.start_child(child, 1).wait(),
        "map": lambda ctx: sum(ctx.map(child, [1, 0])),
        "approval": lambda ctx: ctx.request_approval("Go?").wait().approved,
        "sleep": lambda ctx: ctx.sleep("150m") or 1,
        "signal": waits,
        "backoff": lambda ctx: ctx.step(flaky),
    }

    def flow(ctx):
        ctx.step(mark, "once")
        return ctx.parallel([lambda: calls[call](ctx)])[0] if branched else calls[call](ctx)

    began = timezone.now()
    run = timed(flow)
    durable.advance("2h")
    assert has_expired(run) and {each.status for each in run.children.all()} <= {"cancelled"}
    assert retry(run.id) and get_run(run.id).deadline_at == began + timedelta(hours=4)
    durable.drain(), signal("go", 1)
    for each in Approval.objects.all():
        decide(each.pk, admin_user, approved=True)
    durable.advance("1h")
    assert (get_run(run.id).result, marks()) == (1, ["once"])


def test_a_retry_changes_nothing_while_a_child_is_in_its_undo_steps(durable):
    child = workflow(name="child")(books)
    run = timed(lambda ctx: ctx.start_child(child).wait())
    durable.drain(), pause(child), durable.advance("2h")
    assert not retry(run.id)
    assert has_expired(run)
    resume(child), durable.drain(), retry(run.id), durable.drain(), signal("go"), durable.drain()
    assert status(run) == "completed"


def test_a_rewind_keeps_a_deadline_that_is_ahead_and_renews_one_that_has_passed(durable):
    run = timed(books)
    durable.advance("1h"), rewind(run.id, 1), durable.advance("1h")
    assert has_expired(run) and not retry(run.id)
    rewind(run.id, 1), durable.advance("119m")
    assert status(run) == "suspended"
    durable.advance("1m")
    assert has_expired(run)


def test_continue_as_new_keeps_the_deadline_and_a_restart_has_its_own(durable):
    run = timed(lambda ctx: [ctx.sleep("50m"), ctx.continue_as_new()], run_id="looping")
    durable.advance("2h")
    assert has_expired(run)
    assert start("job", run_id="looping", restart=True).deadline_at == run.deadline_at + timedelta(hours=2)


def test_a_deadline_counts_during_a_pause_and_the_undo_steps_wait(durable, admin_client):
    run = timed(books)
    plain = start("awaits", "token", deadline="1h")
    durable.drain(), pause(queue="default"), durable.advance("3h")
    assert has_expired(plain) and (status(run), len(marks())) == ("pending", 2)
    resume(queue="default")
    assert "Deadline" in text_of(admin_client.get(page_of(run.id)))
    durable.drain()
    assert has_expired(run) and listed(admin_client, attention="needed") == {run.id, plain.id}


def test_a_run_that_was_being_cancelled_ends_as_cancelled(durable):
    run = timed(books)
    durable.drain(), pause("job"), cancel(run.id), durable.advance("3h"), resume("job"), durable.drain()
    assert (status(run), len(marks())) == ("cancelled", 4)


def test_a_blocked_run_fails_once_it_can_run_its_undo_steps(durable, redeploy):
    flow = workflow(name="job", deadline="2h")(books)
    run = flow.start()
    durable.drain(), redeploy(flow)
    broken = workflow(name="job")(waits)
    durable.advance("3h")
    assert status(run) == "blocked"
    redeploy(broken), workflow(name="job")(books), retry(run.id), durable.drain()
    assert has_expired(run) and marks()[2:] == ["no hotel", "no flight"]


@pytest.mark.parametrize("in_worker", [False, True])
def test_a_cancellable_step_is_told(transactional_db, in_worker):
    told = []

    @step(cancellable=True)
    def long():
        give_up = time.monotonic() + PATIENCE
        while not current_step().cancelled and time.monotonic() < give_up:
            time.sleep(0.01)
        told.append(current_step().cancelled)

    flow = workflow(name="job", deadline="3s")(lambda ctx: [ctx.compensate(mark, "undone"), ctx.step(long)])
    if in_worker:
        with running(2):
            run = flow.start().wait("45s")
    else:
        run = flow.start()
        tick()
    assert has_expired(run) and (told, marks()) == ([True], ["undone"])


def test_a_transaction_that_holds_a_child_delays_only_that_deadline(transactional_db, postgres_only):
    run = timed(lambda ctx: ctx.start_child("awaits", "token").wait())
    tick()
    with open_transaction(lambda: list(Run.objects.filter(parent=run.id).locked())), running(2):
        Run.objects.filter(pk=run.id).update(deadline_at=1)
        other = start("awaits", "other", deadline="100ms")
        eventually(lambda: has_expired(other))
        assert status(run) == "suspended"
    tick()
    assert has_expired(run)


def test_a_bulk_retry_does_not_repeat_the_step_at_which_an_expired_run_was_blocked(durable, run_it):
    labels = ["charge"]
    label = labels.copy

    def charges_once(ctx):
        ctx.step(mark, label()[0])
        ctx.sleep("1h")
        ctx.step(mark, "ship")

    workflow(deadline="2h")(charges_once).start()
    durable.drain()
    labels[0] = "changed"
    durable.advance("3h")
    labels[0] = "charge"
    run_it("retry --workflow charges_once")
    durable.drain()
    assert marks() == ["charge", "ship"]


def test_a_run_that_failed_in_time_keeps_its_error_if_its_undo_steps_outlast_the_deadline(durable):
    @step(retries=1, backoff="3h")
    def refund():
        if current_step().attempt == 1:
            raise OSError

    def declines(ctx):
        ctx.compensate(refund)
        raise ValueError("card declined")

    run = workflow(deadline="2h")(declines).start()
    durable.advance("1 day")
    assert (run.wait().status, run.error.splitlines()[0]) == ("failed", "ValueError: card declined")


def test_a_run_keeps_its_error_if_the_deadline_passes_during_its_first_undo_step(durable):
    def refund():
        # What a worker's periodic job does meanwhile.
        with time_machine.travel(timezone.now() + timedelta(hours=3)):
            expiry.expire(run.id)

    def declines(ctx):
        ctx.compensate(refund)
        raise ValueError("card declined")

    run = timed(declines)
    assert (run.wait().status, run.error.splitlines()[0]) == ("failed", "ValueError: card declined")


@pytest.mark.parametrize("then", ["waits", "continues", "crashes"])
def test_a_run_keeps_its_deadline_if_a_deploy_stops_it_failing_before_its_first_undo_step(durable, then):
    is_corrected = []

    def refund():
        if not is_corrected:
            raise KeyboardInterrupt

    def declines(ctx, is_first: bool = True):
        ctx.compensate(refund)
        if not is_corrected:
            raise ValueError("card declined")
        if then == "continues" and is_first:
            ctx.continue_as_new(False)
        waits(ctx)

    run = timed(declines)
    with pytest.raises(KeyboardInterrupt):
        durable.drain()
    is_corrected.append(True)
    if then == "crashes":
        durable.drain()
        # The row as a worker leaves it when it dies after the wait's checkpoint.
        Run.objects.update(status="pending", expired=False, suspended_by=None, suspended_after=None, due_at=db.now())
    durable.advance("1h")
    assert status(run) == "suspended"
    durable.advance("61m")
    assert has_expired(run)


def test_a_rewind_after_the_undo_steps_brings_back_a_deadline_that_is_ahead(durable):
    def declines_once(ctx):
        ctx.step(mark, "tried")
        ctx.compensate(mark, "undone")
        if "undone" not in ctx.step(marks):
            raise ValueError("card declined")
        waits(ctx)

    run = timed(declines_once).wait()
    deadline = run.deadline_at
    durable.advance("1h")
    rewind(run.id, 1)
    assert get_run(run.id).deadline_at == deadline
    durable.advance("61m")
    assert has_expired(run)


@pytest.mark.parametrize("ending", ["failed", "cancelled"])
def test_a_step_is_undone_if_its_pass_was_handed_back_before_it_registered_the_undo_step(durable, ending):
    undone = []

    @workflow(deadline="1h")
    def books(ctx):
        ctx.compensate(undone.append, ctx.step(str, "seat"))
        ctx.sleep("2h")

    run = start(books)
    durable.drain()
    # The rows as a worker leaves them when it gives up the pass just after the step's checkpoint.
    Checkpoint.objects.filter(kind="sleep").delete()
    later = db.now() + 2 * 3600 * 10**6
    Run.objects.update(status="pending", has_undo=None, suspended_by=None, suspended_after=None, due_at=later)
    if ending == "cancelled":
        cancel(run.id)
    durable.advance("90m")
    assert (get_run(run.id).status, undone) == (ending, ["seat"])
