"""Nothing in a handler or a `finally` can change that a run suspends."""

import gc

import pytest

from django_durable import cancel, signal, start, workflow
from tests.app.models import Mark


def history(run):
    return list(run.checkpoints.values_list("name", "status"))


def guarded_by_except_exception(ctx, wait):
    try:
        wait()
    except Exception:
        return "caught"


def guarded_by_bare_except(ctx, wait):
    try:
        wait()
    except:  # noqa: E722
        return "caught"


def raising_another_error(ctx, wait):
    try:
        wait()
    except BaseException:
        raise ValueError("instead") from None


def calling_a_step_in_the_handler(ctx, wait):
    try:
        wait()
    except BaseException:
        ctx.step(lambda: Mark.objects.create(key="handler").pk)


def swallowing_in_a_loop(ctx, wait):
    while True:
        try:
            return wait()
        except:  # noqa: E722
            pass


@pytest.mark.parametrize(
    "body",
    [
        guarded_by_except_exception,
        guarded_by_bare_except,
        raising_another_error,
        calling_a_step_in_the_handler,
    ],
)
def test_no_handler_can_stop_a_suspension(durable, body):
    run = start(workflow(lambda ctx: body(ctx, lambda: ctx.sleep("1h")) or "woke"))
    durable.drain()
    run.refresh_from_db()
    assert (run.status, history(run)) == ("suspended", [("sleep", "sleeping")])
    durable.advance("1h")
    assert (run.wait().result, Mark.objects.count()) == ("woke", 0)


def test_a_workflow_that_swallows_suspension_in_a_loop_is_blocked_until_it_is_mended(durable, redeploy):
    stubborn = workflow(name="job")(lambda ctx: swallowing_in_a_loop(ctx, lambda: ctx.sleep("1h")))
    run = start(stubborn).wait()
    assert (run.status, "catches WorkflowSuspended in a loop" in run.error) == ("blocked", True)
    gc.collect()
    redeploy(stubborn)
    workflow(name="job")(lambda ctx: ctx.sleep("1h") or "woke")
    durable.advance("1h")
    assert run.wait().result == "woke"


def test_a_worker_outlives_a_workflow_that_swallows_suspension_in_a_loop(worker):
    process = worker("--concurrency", "1")
    assert [start(name).wait("45s").status for name in ("swallows", "quick")] == ["blocked", "completed"]
    process.popen.terminate()
    assert process.wait() == 0


@pytest.fixture
def holder(durable):
    def release():
        Mark.objects.create(key="released")

    @workflow
    def holder(ctx, again):
        try:
            ctx.sleep("1h")
            ctx.wait_for_signal("go")
            if again:
                ctx.continue_as_new(False)
        finally:
            ctx.step(release)

    return holder


def test_a_finally_step_runs_once_when_the_block_really_ends(durable, holder):
    run = start(holder, False)
    durable.advance("2h")
    assert not Mark.objects.exists()
    signal("go")
    assert (run.wait().status, Mark.objects.count()) == ("completed", 1)


def test_a_finally_step_does_not_run_when_ctrl_c_cuts_the_pass_short(durable):
    def interrupted():
        raise KeyboardInterrupt

    @workflow
    def careful(ctx):
        try:
            ctx.step(interrupted)
        finally:
            ctx.step(int)

    run = start(careful)
    with pytest.raises(KeyboardInterrupt):
        durable.drain()
    assert history(run) == []


def test_a_finally_step_does_not_run_on_cancel(durable, holder):
    run = start(holder, False)
    durable.drain()
    cancel(run.id)
    durable.advance("2h")
    assert not Mark.objects.exists()


def test_a_finally_step_does_not_run_on_continue_as_new(durable, holder):
    run = start(holder, True)
    signal("go")
    durable.advance("1h")
    run.refresh_from_db()
    assert (run.input, Mark.objects.count()) == (False, 0)
