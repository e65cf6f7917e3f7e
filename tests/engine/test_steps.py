"""Workflows and steps."""

import asyncio
import logging
import sys
import threading
import uuid
from datetime import timedelta
from functools import partial

import pytest
from django.db import transaction
from django.utils import timezone

import django_durable
from django_durable import (
    ConfigError,
    DurableError,
    RetryAfter,
    StepError,
    current_step,
    get_run,
    start,
    step,
    tick,
    workflow,
)
from django_durable.definition import registry
from django_durable.engine.pass_clock import Clock
from django_durable.models import Run
from tests.app.flows.worker import quick
from tests.app.models import Mark
from tests.helpers.shorthand import job


def history(run):
    return list(run.checkpoints.values_list("name", "status"))


def test_every_public_error_is_a_durable_error():
    errors = [getattr(django_durable, name) for name in django_durable.__all__ if name.endswith("Error")]
    assert len(errors) >= 8
    assert all(issubclass(error, DurableError) for error in errors)


def test_workflows_py_of_an_installed_app_is_found():
    assert any(each.module.startswith("tests.app.flows.") for each in registry.workflows.values())


def test_a_workflow_has_its_functions_name_unless_given_options(durable):
    @workflow
    def plain(ctx):
        return "no input"

    @workflow(name="other", version=3, queue="slow")
    def renamed(ctx, value):
        return value

    runs = [start(plain).wait(), start(renamed, 5).wait()]
    assert [(run.workflow, run.version, run.queue, run.result) for run in runs] == [
        ("plain", 1, "default", "no input"),
        ("other", 3, "slow", 5),
    ]


def test_a_name_and_version_can_be_defined_once():
    workflow(name="twice")(lambda ctx: 1)
    workflow(name="twice", version=2)(lambda ctx: 2)
    with pytest.raises(
        ConfigError, match=r"'twice' version 1 is already defined in tests\.engine\.test_steps.*another name"
    ):
        workflow(name="twice")(lambda ctx: 3)


async def async_generator(ctx):
    yield


def generator(ctx):
    yield


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: workflow(async_generator), "is a generator"),
        (lambda: workflow(generator), "is a generator"),
        (lambda: workflow(lambda: 1), r"must take \(ctx\) or \(ctx, \.\.\.\)"),
        (lambda: workflow("name"), r"Write @workflow\(name='name'\)"),
        (lambda: workflow(version=0)(lambda ctx: 1), "whole number from 1"),
        (lambda: workflow(version="2")(lambda ctx: 1), "whole number from 1"),
        (lambda: workflow(queue="")(lambda ctx: 1), "queue name is empty"),
        (lambda: step("name"), r"Write @step\(name='name'\)"),
        (lambda: step(retries=-1), "not a count"),
        (lambda: step(retries=True), "not a count"),
        (lambda: step(backoff=5), "has no unit"),
        (lambda: step(retry_on="ValueError"), "exception classes"),
        (lambda: step(retry_on=(ValueError(),)), "exception classes"),
        (lambda: step(atomic="default"), "True or False"),
    ],
)
def test_a_bad_definition_is_refused_with_its_remedy(define, message):
    before = dict(registry.workflows)
    with pytest.raises(ConfigError, match=message):
        define()
    assert registry.workflows == before


def test_replay_returns_a_steps_record_without_calling_it(durable):
    calls = []

    def add(a, *, fn):
        calls.append((a, fn))
        return a + fn

    @workflow
    def flow(ctx):
        total = ctx.step(add, 1, fn=2)
        ctx.sleep("1h")
        return total

    run = start(flow)
    assert durable.advance("1h") == 2
    assert (run.wait().result, calls) == (3, [(1, 2)])


def test_a_steps_arguments_are_not_stored_and_so_can_be_anything(durable):
    @workflow
    def flow(ctx):
        return ctx.step(lambda mark, lock: len(mark.key), Mark(key="hunter2"), threading.Lock())

    run = start(flow).wait()
    assert run.result == 7
    assert "hunter2" not in str(list(run.checkpoints.values()))


def test_an_async_step_is_awaited_and_can_use_the_orm(durable):
    @step(retries=1)
    async def create(key):
        await asyncio.sleep(0)
        await Mark.objects.acreate(key=key)
        return current_step().attempt

    assert start(workflow(lambda ctx: ctx.step(create, "async"))).wait().result == 1
    assert Mark.objects.get().key == "async"


def test_a_step_with_options_stays_directly_callable():
    @step(name="renamed", retries=3, atomic=True)
    def double(value):
        """Twice the value."""
        return value * 2

    @step
    async def later():
        return 1

    assert (double(4), double.__name__, double.__doc__) == (8, "double", "Twice the value.")
    assert asyncio.run(later()) == 1


def test_a_checkpoint_is_named_after_its_step_whatever_kind_of_callable_that_is(durable):
    class Mailer:
        def __call__(self): ...
        def send(self): ...

    def charge(amount): ...

    @workflow
    def flow(ctx):
        for fn in (Mailer(), Mailer().send, partial(charge, 1), step(name="custom")(Mailer().send)):
            ctx.step(fn)
        ctx.step(step(retries=1)(partial(charge, 1)))
        ctx.step(step(retries=1)(Mailer()))

    names = [name for name, _ in history(start(flow).wait())]
    assert names == ["Mailer", "send", "charge", "custom", "charge", "Mailer"]


def test_calling_a_step_instead_of_passing_it_is_explained(durable):
    run = start(workflow(lambda ctx: ctx.step(len("abc")))).wait()
    assert "Write ctx.step(fn, x), not ctx.step(fn(x))" in run.error


def test_a_workflow_given_as_a_step_is_explained(durable):
    run = start(workflow(lambda ctx: ctx.step(quick))).wait()
    assert "Use ctx.start_child(quick)" in run.error


def test_a_step_has_one_attempt_by_default(durable):
    run = start(workflow(lambda ctx: ctx.step(lambda: 1 / 0))).wait()
    assert (run.status, run.checkpoints.get().attempts) == ("failed", 1)


def test_backoff_doubles_with_jitter_up_to_an_hour(durable):
    moments = []

    @step(retries=7, backoff="2m")
    def flaky():
        moments.append(timezone.now())
        raise ConnectionError

    run = start(workflow(lambda ctx: ctx.step(flaky)))
    durable.advance("1d")
    gaps = [(later - earlier).total_seconds() for earlier, later in zip(moments, moments[1:], strict=False)]  # noqa: RUF007
    bases = [120, 240, 480, 960, 1920]
    assert all(base <= gap <= base * 1.25 for base, gap in zip(bases, gaps[:5], strict=True))
    assert gaps[:5] != bases
    assert gaps[5:] == [3600, 3600]
    assert (run.wait().status, run.checkpoints.get().attempts) == ("failed", 8)


def test_backoff_is_a_suspension_of_about_a_second_by_default(durable):
    @step(retries=1)
    def flaky():
        if current_step().attempt == 1:
            raise ConnectionError
        return "second"

    run = start(workflow(lambda ctx: ctx.step(flaky)))
    durable.advance("999ms")
    run.refresh_from_db()
    assert (run.status, run.lease, history(run)) == ("suspended", None, [("flaky", "retrying")])
    durable.advance("251ms")
    assert run.wait().result == "second"


@pytest.mark.parametrize(("error", "attempts"), [(ConnectionResetError, 3), (ValueError, 1)])
def test_only_the_errors_in_retry_on_are_retried(durable, error, attempts):
    @step(retries=2, retry_on=(ConnectionError,))
    def flaky():
        raise error

    run = start(workflow(lambda ctx: ctx.step(flaky)))
    durable.advance("1m")
    assert run.checkpoints.get().attempts == attempts


@pytest.mark.parametrize(("atomic", "rows"), [(True, 1), (False, 3)])
def test_an_atomic_steps_writes_happen_once_and_an_ordinary_steps_at_least_once(durable, atomic, rows):
    @step(retries=2, atomic=atomic)
    def write():
        Mark.objects.create(key="written")
        if current_step().attempt < 3:
            raise ConnectionError

    run = start(workflow(lambda ctx: ctx.step(write)))
    durable.advance("1m")
    assert (run.wait().status, Mark.objects.count()) == ("completed", rows)


def test_an_atomic_step_whose_result_cannot_be_recorded_writes_nothing(durable):
    @step(atomic=True)
    def write():
        return {Mark.objects.create(key="written").pk}

    assert start(workflow(lambda ctx: ctx.step(write))).wait().status == "failed"
    assert not Mark.objects.exists()


def test_the_idempotency_key_is_the_same_on_every_attempt_and_unique_otherwise(durable):
    seen = []

    @step(retries=1)
    def note():
        seen.append(current_step())
        if current_step().attempt == 1:
            raise ConnectionError

    @workflow
    def flow(ctx):
        ctx.step(note)
        ctx.step(note)

    for run_id in ("a", "b", "a"):
        start(flow, run_id=run_id)
        durable.advance("1m")
        Run.objects.all().delete()
    assert [(each.run_id, each.attempt) for each in seen] == [(id, n) for id in "aba" for n in (1, 2, 1, 2)]
    keys = [each.idempotency_key for each in seen]
    assert keys[::2] == keys[1::2]
    assert len(set(keys)) == 6


def test_current_step_outside_a_step_is_an_error():
    with pytest.raises(ConfigError, match=r"outside a step.*ctx\.step"):
        current_step()


def test_a_step_error_is_the_same_on_replay(durable):
    seen = []

    def decline():
        raise ConnectionResetError("card declined")

    @workflow
    def flow(ctx):
        try:
            ctx.step(decline)
        except StepError as error:
            kinds = [error.is_a(kind) for kind in (ConnectionResetError, OSError, (KeyError, OSError), ValueError)]
            seen.append((error.step, error.message, kinds, error.traceback))
        ctx.sleep("1s")

    run = start(flow)
    durable.advance("1s")
    first, replayed, _ = seen
    assert first == replayed
    assert first[:3] == ("decline", "card declined", [True, True, True, False])
    assert 'raise ConnectionResetError("card declined")' in first[3]
    assert (run.wait().status, history(run)[0]) == ("completed", ("decline", "failed"))


def test_an_uncaught_step_error_fails_the_run(durable):
    def decline():
        raise ValueError("card declined")

    run = start(workflow(lambda ctx: ctx.step(decline))).wait()
    assert run.status == "failed"
    assert run.error.startswith('StepError: Step "decline" failed with ValueError: card declined')
    assert "retry the run" in run.error


def test_sys_exit_in_a_step_fails_only_the_step(durable):
    run = start(workflow(lambda ctx: ctx.step(sys.exit, 3))).wait()
    assert (run.status, "SystemExit" in run.error) == ("failed", True)


def test_run_id_now_and_uuid_are_stable_on_replay(durable):
    seen = []

    @workflow
    def flow(ctx):
        seen.append((ctx.run_id, ctx.now(), ctx.uuid(), ctx.uuid()))
        ctx.sleep("1h")
        return ctx.now() - seen[0][1] == timedelta(hours=1)

    began = timezone.now()
    run = start(flow, run_id="stable")
    durable.advance("1h")
    first, replayed, _ = seen
    assert first == replayed
    assert first[:2] == ("stable", began)
    assert isinstance(first[2], uuid.UUID) and first[2] != first[3]
    assert run.wait().result is True


def test_the_logger_is_silent_during_replay(durable, caplog):
    @workflow
    def flow(ctx):
        for line in ("one", "two"):
            ctx.logger.info(line)
            ctx.sleep("1s")
        ctx.logger.info("three")

    run = start(flow)
    with caplog.at_level(logging.INFO, "django_durable.workflow"):
        durable.advance("2s")
    records = [each for each in caplog.records if each.name == "django_durable.workflow"]
    assert [(each.message, each.run_id) for each in records] == [(line, run.id) for line in ("one", "two", "three")]


def test_a_durable_call_inside_a_step_is_refused_and_not_retried(durable):
    @workflow
    def flow(ctx):
        try:
            ctx.step(step(name="outer", retries=3)(lambda: ctx.sleep("1s")))
        except ConfigError as error:
            return [isinstance(error, StepError), str(error)]

    run = start(flow).wait()
    assert run.result[0] and "ConfigError: A durable call was made inside a step. Move it" in run.result[1]
    assert history(run) == [("outer", "failed")]


def test_a_durable_call_from_another_thread_is_refused(durable):
    errors = []

    @workflow
    def flow(ctx):
        def call():
            with pytest.raises(ConfigError) as caught:
                ctx.uuid()
            errors.append(str(caught.value))

        thread = threading.Thread(target=call)
        thread.start()
        thread.join()

    assert history(start(flow).wait()) == []
    assert "another thread" in errors[0]


def test_a_durable_call_inside_the_workflows_own_atomic_is_refused(durable):
    @workflow
    def flow(ctx):
        with ctx.unguarded(), transaction.atomic():
            ctx.step(Mark.objects.create, key="never")

    run = start(flow).wait()
    assert run.error.startswith("ConfigError: A durable call was made inside atomic()")
    assert "@step(atomic=True)" in run.error
    assert history(run) == []


def test_a_replay_that_does_not_match_blocks_the_run_and_runs_no_step(durable, redeploy):
    @workflow
    def flow(ctx):
        ctx.sleep("1s")

    run = start(flow)
    durable.drain()
    redeploy(flow)
    workflow(name="flow")(lambda ctx: ctx.step(step(name="added")(lambda: Mark.objects.create().pk)))
    durable.advance("1s")
    assert run.wait().status == "blocked"
    assert 'it recorded sleep "sleep", but the code asks for step "added"' in run.error
    assert not Mark.objects.exists()


@pytest.mark.parametrize(
    ("retry_on", "attempts"),
    [(ValueError, ["attempt 1 of 2", "attempt 2 of 2"]), (KeyError, ["attempt 1, which is not retried"])],
)
def test_the_log_promises_no_attempt_that_will_not_come(durable, caplog, retry_on, attempts):
    parse = step(name="parse", retries=1, retry_on=retry_on)(lambda: int("x"))
    start(workflow(name="parses")(lambda ctx: ctx.step(parse)))
    durable.advance("1h")
    said = [line.partition("failed, ")[2] for line in caplog.messages]
    assert [line.partition(":")[0] for line in said if line.startswith("attempt")] == attempts


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("error", [ValueError(), RetryAfter(0)])
def test_a_retry_with_no_delay_does_not_wait_for_an_estimate_of_the_time(monkeypatch, error):
    # A slow answer from the database puts the estimate ahead of its clock.
    estimate = Clock.estimate
    monkeypatch.setattr(Clock, "now_or_later", lambda self: estimate(self) + 60_000_000)
    errors = [error]

    @step(retries=1, backoff=0)
    def fails_once():
        if errors:
            raise errors.pop()

    run = job(lambda ctx: ctx.step(fails_once))
    tick()
    assert get_run(run.id).status == "completed"
