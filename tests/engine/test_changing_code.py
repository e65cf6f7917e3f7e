"""Versions, blocked runs, patches, continue_as_new and step timeouts."""

import threading
from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command
from django.utils import timezone

from django_durable import bounds, cancel, current_step, get_event, get_run, signal, start, step, tick, update, workflow
from django_durable.models import Approval, BufferedSignal, Checkpoint, Run, Webhook
from tests.app.flows.worker import mark
from tests.helpers.shorthand import marks


def original(ctx):
    ctx.step(mark, "first")
    ctx.wait_for_signal(ctx.run_id)
    ctx.step(mark, "last")


def with_a_new_step(ctx):
    ctx.step(step(name="inserted")(mark), "inserted")
    original(ctx)


@pytest.fixture
def deploy(redeploy):
    """Put new code under the name "job"."""
    deployed = []

    def put(fn):
        if deployed:
            redeploy(deployed.pop())
        deployed.append(workflow(name="job")(fn))

    return put


def test_a_run_stays_on_its_version_and_waits_for_a_worker_that_has_it(durable, redeploy):
    def define(version):
        return workflow(name="job", version=version)(lambda ctx: [ctx.sleep("1h"), version][1])

    first = define(1)
    old = start("job")
    durable.drain()
    define(10), define(2), redeploy(first)
    new = start("job")
    durable.advance("2h")
    assert (new.wait().result, get_run(old.id).status) == (10, "suspended")
    define(1)
    assert old.wait().result == 1


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        (with_a_new_step, 'position 1: it recorded step "mark", but the code asks for step "inserted"'),
        (lambda ctx: ctx.step(mark, "first"), 'position 2: it recorded signal "r", but the code returns'),
        (lambda ctx: 1 / 0, "but the code raises ZeroDivisionError"),
        (lambda ctx: ctx.continue_as_new(), "but the code calls continue_as_new"),
    ],
)
def test_a_mismatch_is_found_by_check_blocks_the_run_and_heals_on_rollback(durable, deploy, capsys, changed, words):
    deploy(original)
    run = start("job", run_id="r")
    durable.drain()
    call_command("durable", "check")
    deploy(changed)
    before = list(Run.objects.values()), list(Checkpoint.objects.values())
    with pytest.raises(CommandError):
        call_command("durable", "check")
    assert (list(Run.objects.values()), list(Checkpoint.objects.values())) == before
    report = capsys.readouterr().out
    assert "r (job): " in report and words in report

    signal("r")
    assert run.wait().status == "blocked" and words in run.error and marks() == ["first"]
    deploy(original)
    durable.advance("1m")
    assert (run.wait().status, run.error, marks()) == ("completed", "", ["first", "last"])


def test_a_blocked_run_is_tried_again_at_growing_intervals(durable, deploy):
    deploy(original)
    start("job", run_id="r")
    durable.drain()
    deploy(with_a_new_step)
    signal("r")
    durable.drain()
    gaps = []
    for _ in range(8):
        gaps.append(get_run("r").due_at - timezone.now())
        assert durable.advance(gaps[-1]) == 1
    assert gaps == [timedelta(minutes=each) for each in (1, 2, 4, 8, 16, 32, 60, 60)]


def test_check_runs_no_step_of_a_run_that_is_due_and_names_missing_code(durable, redeploy, capsys):
    start("quick"), start(gone := workflow(name="gone")(original), run_id="orphan")
    redeploy(gone)
    with pytest.raises(CommandError):
        call_command("durable", "check")
    assert "orphan (gone): There is no code for version 1" in capsys.readouterr().out and marks() == []


def test_patched_is_false_only_for_runs_that_had_passed_it_and_can_then_be_deleted(durable, deploy):
    def loop(new):
        def job(ctx):
            for _ in range(3):
                if new(ctx):
                    ctx.step(mark, ctx.run_id)
                ctx.sleep("1h")

        return job

    deploy(loop(lambda ctx: False))
    old = start("job", run_id="old")
    durable.drain()
    unstarted = start("job", run_id="unstarted")
    deploy(loop(lambda ctx: ctx.patched("mark")))
    call_command("durable", "check")
    durable.advance("2h")
    new = start("job", run_id="new")
    durable.advance("1h")
    assert old.wait().status == unstarted.wait().status == "completed"
    deploy(loop(lambda ctx: True))
    durable.advance("2h")
    assert new.wait().checkpoints.count() == 6
    assert sorted(marks()) == ["new"] * 3 + ["unstarted"] * 3


def test_continue_as_new_keeps_signals_and_events_and_closes_or_detaches_the_rest(durable, client):
    keys = []

    def generation(ctx, number: int):
        keys.append((ctx.step(lambda: current_step().idempotency_key), ctx.start_child("naps", "1d").run_id))
        if number:
            return ctx.wait_for_signal("t"), ctx.on_update("u"), ctx.wait_for_signal("end")
        ctx.set_event("kept", 1), ctx.request_approval("Go?"), ctx.webhook(), ctx.sleep("1s")
        ctx.continue_as_new(1)

    run = start(workflow(generation), 0)
    durable.drain()
    workflow(version=2)(generation)
    signal("t", "early"), update(run.id, "u", "earlier")
    durable.advance("1s")
    run = get_run(run.id)
    assert (run.version, run.input, run.status, get_event(run.id, "kept")) == (2, 1, "suspended", 1)
    assert [each.result for each in run.checkpoints.all()[2:]] == ["early", "earlier", None]
    assert not Approval.objects.open().exists() and client.post(Webhook.objects.get().url).status_code == 410
    assert len({*keys[0], *keys[-1]}) == 4
    cancel(run.id)
    assert [get_run(child).status for _, child in (keys[0], keys[-1])] == ["suspended", "cancelled"]


# With commits: inside one transaction, PostgreSQL steps over every row that the transaction has deleted.
@pytest.mark.django_db(transaction=True)
def test_with_continue_as_new_the_history_stays_short_over_10000_signals():
    longest = []

    @workflow
    def counter(ctx, total: int):
        for _ in range(100):
            if (amount := ctx.wait_for_signal("add")) is None:
                return total
            total += amount
        with ctx.unguarded():
            longest.append(Checkpoint.objects.count())
        ctx.continue_as_new(total)

    run = start(counter, 0)
    BufferedSignal.objects.bulk_create(BufferedSignal(token="add", payload=n, sent_at=0) for n in range(10_000))
    signal("add")
    tick()
    assert (get_run(run.id).result, longest) == (sum(range(10_000)), [100] * 100)


def test_a_history_at_its_limit_blocks_the_run_with_advice(durable):
    @workflow
    def endless(ctx):
        while True:
            ctx.step(int)

    run = start(endless)
    done = {"run_id": run.id, "kind": "step", "name": "int", "status": "completed", "created_at": 0, "ended_at": 0}
    Checkpoint.objects.bulk_create(Checkpoint(position=n, **done) for n in range(1, bounds.HISTORY_LENGTH - 1))
    assert run.wait().status == "blocked" and "continue_as_new" in run.error
    assert run.checkpoints.count() == 50_000


@pytest.mark.parametrize("atomic", [False, True])
def test_an_attempt_that_overruns_fails_and_its_late_result_is_discarded(transactional_db, atomic):
    release, late = threading.Event(), []

    @step(timeout="2s", atomic=atomic)
    def slow():
        late.append(threading.current_thread())
        mark("late")
        # An atomic step on SQLite holds the only write lock, so its failure cannot be recorded until it ends.
        release.wait(3 if atomic else 60)
        return "late"

    run = start(workflow(name="job")(lambda ctx: ctx.step(slow)))
    tick()
    release.set()
    late[0].join()
    assert run.wait(0).status == "failed" and "TimeoutError" in run.error
    assert (run.checkpoints.get().result, marks()) == (None, [] if atomic else ["late"])


def test_an_attempt_that_overruns_is_retried_beside_itself(transactional_db):
    second = threading.Event()

    @step(timeout="500ms", retries=5, backoff=0)
    def slow_at_first():
        if current_step().attempt == 1:
            second.wait(60)
        second.set()
        return current_step().attempt

    run = start(workflow(name="job")(lambda ctx: ctx.step(slow_at_first)))
    tick()
    assert run.wait(0).result > 1
