"""Starting, reading, cancelling and retrying runs."""

import uuid

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import Group
from django.db import transaction

import django_durable
from django_durable import (
    ConfigError,
    RunConflictError,
    RunNotFoundError,
    StepError,
    WorkflowNotFoundError,
    cancel,
    current_step,
    get_run,
    lifecycle,
    mint_webhook,
    retry,
    signal,
    start,
    step,
    tick,
    update,
    workflow,
)
from django_durable.models import BufferedSignal, Run, Webhook
from tests.app.models import Mark


def test_start_returns_the_run_as_it_is_stored(db):
    run = start("quick", "key")
    stored = get_run(run.id)
    assert uuid.UUID(run.id) and (run.status, run.workflow, run.version, run.input) == ("pending", "quick", 1, "key")
    assert [each.value_from_object(run) for each in Run._meta.fields] == [
        each.value_from_object(stored) for each in Run._meta.fields
    ]


def test_an_existing_id_returns_that_run_untouched_unless_its_workflow_differs(durable):
    start("quick", "first", run_id="r").wait()
    again = start("quick", "second", run_id="r")
    assert (again.input, again.status, durable.drain()) == ("first", "completed", 0)
    with pytest.raises(RunConflictError, match="another run id"):
        start("heavy", run_id="r")


@pytest.mark.parametrize("run_id", ["", " ", 7, "x" * 256, "a\0", "\ud800"])
def test_a_bad_run_id_is_refused(db, run_id):
    for call in (lambda: start("quick", run_id=run_id), lambda: get_run(run_id), lambda: cancel(run_id)):
        with pytest.raises(ConfigError, match="run id"):
            call()
    assert not Run.objects.exists()


def test_what_is_unknown_is_named(db):
    with pytest.raises(WorkflowNotFoundError, match="Did you mean 'quick'"):
        start("quik")
    for call in (get_run, cancel, retry):
        with pytest.raises(RunNotFoundError, match="'nobody'"):
            call("nobody")


def test_a_run_knows_its_subject(db):
    mark, group = Mark.objects.create(pk=1), Group.objects.create(pk=1)
    run = start("quick", subject=mark)
    start("quick", subject=group)
    assert (get_run(run.id).subject, list(Run.objects.for_subject(mark))) == (mark, [run])
    mark.delete()
    assert get_run(run.id).subject is None
    for unfit in (Mark(), "mark"):
        with pytest.raises(ConfigError, match="subject"):
            start("quick", subject=unfit)


def test_every_write_joins_the_callers_transaction(transactional_db):
    waiting, failed = start("awaits", "t"), start("naps", "no duration")
    tick()
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        start("quick"), signal("t"), signal("other"), update(waiting.id, "u"), mint_webhook("t")
        assert cancel(waiting.id) and retry(failed.id)
        raise ZeroDivisionError
    assert sorted(Run.objects.values_list("status", flat=True)) == ["failed", "suspended"]
    assert (tick(), BufferedSignal.objects.count(), Webhook.objects.count()) == (0, 0, 0)


def test_the_async_twins_do_the_same(durable):
    async def view():
        await django_durable.astart("awaits", "t", run_id="r")
        await django_durable.asignal("t", 1)
        doomed = await django_durable.asignal_with_start("awaits", "u", run_id="doomed", token="u")
        hook = await django_durable.amint_webhook("t")
        assert await django_durable.arevoke_webhook(hook.token) and await django_durable.acancel(doomed.id)
        assert not await django_durable.aretry("r") and (await django_durable.aupdate("r", "u")).accepted
        assert await django_durable.aget_event("r", "key", 5) == 5
        return await django_durable.aget_run("r")

    assert async_to_sync(view)().wait().result == 1


def test_wait_gives_up_at_its_timeout_and_refuses_inside_a_transaction(transactional_db):
    run = start("quick")
    with pytest.raises(TimeoutError, match="Is a worker running"):
        run.wait("10ms")
    with transaction.atomic(), pytest.raises(ConfigError, match="transaction"):
        run.wait("1s")
    assert (tick(), run.wait("1s").status, tick()) == (1, "completed", 0)


@pytest.mark.parametrize(("name", "input"), [("naps", "1h"), ("awaits", "t")])
@pytest.mark.parametrize("begun", [False, True])
def test_a_cancelled_run_never_resumes_and_later_signals_are_buffered(durable, name, input, begun):
    run = start(name, input)
    if begun:
        durable.drain()
    assert (cancel(run.id), cancel(run.id), retry(run.id)) == (True, False, False)
    assert (signal("t").delivered, durable.advance("2h"), run.wait().status) == (False, 0, "cancelled")
    assert [each.status for each in run.checkpoints.all()] == ["cancelled"] * begun


def test_retry_reopens_the_failed_step_with_fresh_attempts_and_the_same_key(durable):
    attempts = []

    @step(retries=1, backoff=0)
    def flaky():
        attempts.append((current_step().attempt, current_step().idempotency_key))
        return 1 / (len(attempts) > 3)

    @workflow
    def job(ctx):
        ctx.step(lambda: Mark.objects.create().pk)
        return ctx.step(flaky)

    run = start(job).wait()
    assert run.status == "failed" and "ZeroDivisionError" in run.error and "1 / (len" in run.error
    assert retry(run.id) and not retry(run.id)
    assert (run.wait().result, run.error, Mark.objects.count()) == (1, "", 1)
    assert [number for number, _ in attempts] == [1, 2, 1, 2] and len({key for _, key in attempts}) == 1


@pytest.mark.parametrize("fails", [lambda ctx: ctx.step(int, "x"), lambda ctx: ctx.wait_for_signal("t", timeout=0)])
def test_a_reopened_checkpoint_keeps_its_position_from_a_patch(durable, fails):
    deployed = []

    @workflow
    def job(ctx):
        if deployed and ctx.patched("new"):
            ctx.step(list)
        fails(ctx)

    run = start(job).wait()
    before = [(each.name, each.status) for each in run.checkpoints.all()]
    deployed.append(True)
    assert retry(run.id) and run.checkpoints.open().count() == 1
    assert (run.wait().status, [(each.name, each.status) for each in run.checkpoints.all()]) == ("failed", before)


def test_an_atomic_step_that_cancels_its_own_run_is_told_why_it_cannot(durable):
    run = start(workflow(name="quits")(lambda ctx: ctx.step(step(atomic=True)(cancel), ctx.run_id))).wait()
    assert run.status == "failed" and "Cancel in a step that is not atomic" in run.error


def test_retry_replays_a_failure_that_the_workflow_had_handled(durable):
    calls, broken = [], [True]

    @workflow
    def job(ctx):
        with pytest.raises(StepError):
            ctx.step(lambda: calls.append(1) or 1 / 0)
        assert not broken

    run = start(job).wait()
    broken.clear()
    assert retry(run.id)
    assert (run.wait().status, calls) == ("completed", [1])


def test_lifecycle_signals_are_sent_once_after_the_commit(transactional_db, redeploy, request):
    heard = []

    def listen(signal, run, **kwargs):
        heard.append((signal is lifecycle.run_ended, run.id, run.status))
        raise RuntimeError("A receiver's fault is its own.")

    for each in (lifecycle.run_ended, lifecycle.run_blocked):
        each.connect(listen)
        request.addfinalizer(lambda each=each: each.disconnect(listen))
    changes = workflow(name="changes")(lambda ctx: ctx.wait_for_signal("t"))
    start("quick", run_id="a"), start("naps", "no duration", run_id="b"), start(changes, run_id="c")
    tick()
    redeploy(changes)
    workflow(name="changes")(lambda ctx: ctx.sleep("1s"))
    signal("t")
    tick()
    Run.objects.filter(pk="c").update(due_at=0)
    assert tick() == 1
    with transaction.atomic():
        cancel("c")
        assert len(heard) == 3
    assert heard == [(True, "a", "completed"), (True, "b", "failed"), (False, "c", "blocked"), (True, "c", "cancelled")]
