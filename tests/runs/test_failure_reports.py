"""A run that fails or is blocked is one line at ERROR, and one event of the real sentry-sdk."""

import asyncio
import dataclasses
import json
import logging
import time
import traceback
from contextlib import contextmanager

import pydantic
import pytest
import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport

from django_durable import StepError, bounds, cancel, current_step, retry, start, step, tick, workflow
from django_durable.middleware import Middleware
from django_durable.models import Run
from django_durable.worker.main import WorkerProcess
from tests.helpers.shorthand import job


class Memory(Transport):
    def __init__(self):
        super().__init__()
        self.events = []

    def capture_envelope(self, envelope):
        self.events += filter(None, [envelope.get_event()])


@contextmanager
def sentry(**options):
    # Its integrations for Django and others would stay patched in, for every later test.
    sentry_sdk.init(
        "http://key@127.0.0.1/1", transport=(memory := Memory()), auto_enabling_integrations=False, **options
    )
    try:
        yield memory.events
    finally:
        sentry_sdk.get_client().close()
        sentry_sdk.get_global_scope().set_client(None)


@pytest.fixture
def events():
    with sentry() as sent:
        yield sent


def group(event):
    """What Sentry groups by: each exception's type, with its frames if it has any, and otherwise its message."""
    return [
        (
            each["type"],
            [(at["module"], at["function"], at["context_line"]) for at in each.get("stacktrace", {}).get("frames", [])]
            or each["value"],
        )
        for each in event["exception"]["values"]
    ]


def errors(caplog):
    return [each for each in caplog.records if each.levelno >= logging.ERROR]


class Declined(Exception):
    def __init__(self, code, *, bank):
        super().__init__(f"{bank} said {code}")


def call_bank(card):
    try:
        {}[card]
    except KeyError as error:
        raise Declined(card, bank="Acme") from error


def charge(card):
    call_bank(card)


def at_once(ctx, card):
    ctx.step(charge, card)


def before_a_sleep(ctx, card):
    try:
        ctx.step(charge, card)
    finally:
        ctx.sleep("1m")


def before_compensation(ctx, card):
    tries = step(retries=1, backoff="1m")(lambda: 1 / (current_step().attempt - 1))
    ctx.compensate(tries)
    ctx.step(charge, card)


def in_a_branch(ctx, card):
    ctx.parallel([lambda: ctx.step(charge, card), lambda: ctx.sleep("1d")])


async def in_a_task_group(ctx, card):
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(ctx.step(charge, card))


def as_an_undo_step(ctx, card):
    ctx.compensate(charge, card)
    raise ValueError("no seats")


@pytest.mark.parametrize("flow", [before_a_sleep, before_compensation, in_a_branch, in_a_task_group, as_an_undo_step])
def test_a_steps_failure_is_one_event_with_its_own_stack_however_it_ends_the_run(durable, events, caplog, flow):
    runs = [start(workflow(at_once), "visa").wait(), start(workflow(flow), "amex")]
    durable.advance("3h")
    first, second = events
    assert group(first) == group(second)
    assert [(kind, [at[1] for at in frames]) for kind, frames in group(second)] == [
        ("KeyError", ["call_bank"]),
        ("Declined", ["charge", "call_bank"]),
    ]
    assert second["exception"]["values"][-1]["value"] == "Acme said amex"
    assert [each["extra"]["run_id"] for each in events] == [each.id for each in runs]
    assert [(each.run_id, each.exc_info[0]) for each in errors(caplog)] == [(each.id, Declined) for each in runs]


def test_in_the_pass_in_which_it_failed_it_is_the_very_exception(transactional_db, caplog):
    raised = Declined(1, bank="Acme")

    @step(timeout="30s")
    async def pay():
        raise raised

    job(lambda ctx: ctx.step(pay)), tick()
    assert [each.exc_info[1] for each in errors(caplog)] == [raised]


def test_it_is_one_event_where_sentry_also_listens_to_the_log(durable):
    with sentry(integrations=[LoggingIntegration(event_level=logging.ERROR)]) as events:
        job(at_once, "visa").wait()
    assert [each["logger"] for each in events] == ["django_durable"]


def test_a_failure_that_is_caught_or_retried_or_a_cancel_is_no_event(durable, events):
    def flow(ctx):
        with pytest.raises(StepError):
            ctx.step(step(retries=2)(lambda: 1 / 0))
        ctx.sleep("1d")

    run = job(flow)
    durable.advance("1h"), cancel(run.id, compensate=True)
    assert (run.wait().status, events) == ("cancelled", [])


def test_a_workflows_own_error_has_the_steps_among_its_causes(durable, events):
    def flow(ctx):
        try:
            ctx.step(charge, "visa")
        except StepError as error:
            raise ValueError("unpaid") from error

    job(flow).wait()
    assert [kind for kind, _ in group(*events)] == ["KeyError", "Declined", "StepError", "ValueError"]


def test_the_timeouts_of_two_steps_are_two_groups(durable, events):
    slow = step(timeout="1ms")(lambda: time.sleep(0.01))
    start(workflow(name="one")(lambda ctx: ctx.step(slow))).wait()
    start(workflow(name="two")(lambda ctx: ctx.step(slow))).wait()
    assert group(events[0]) != group(events[1]) and group(events[0])[0][0] == "TimeoutError"


def test_a_blocked_run_is_reported_once_however_often_it_is_tried(durable, events, caplog, redeploy):
    old = workflow(name="job")(lambda ctx: [ctx.step(int), ctx.sleep("1m")])
    runs = [start(old), start(old)]
    durable.drain(), redeploy(old)
    workflow(name="job")(lambda ctx: ctx.step(str))
    durable.advance("1d")
    assert caplog.text.count("blocked: Replay does not match") > 20
    assert (len(events), len(errors(caplog)), group(events[0])) == (2, 2, group(events[1]))
    assert group(events[0])[0][1].startswith("job: Replay does not match")
    retry(runs[0].id), durable.drain()
    assert len(events) == 3


def test_a_blocked_run_that_got_further_is_reported_again(durable, events, settings, monkeypatch):
    allowed = []

    def around_step(self, step, captured):
        allowed.index(step.name)
        return sentry_sdk.new_scope()

    monkeypatch.setattr(Tagging, "around_step", around_step)
    settings.DURABLE = {"MIDDLEWARE": [f"{__name__}.Tagging"]}
    job(lambda ctx: [ctx.step(int), ctx.step(str)]).wait()
    allowed.append("int"), durable.advance("3h")
    assert len(events) == 2


def test_a_blocked_run_that_will_no_longer_be_tried_is_reported_again(durable, events):
    run = job(lambda ctx: None)
    Run.objects.update(status="blocked", error="Replay does not match", failed_passes=1, crashes=bounds.CRASHES)
    durable.drain()
    assert "died 5 times" in run.wait().error and len(events) == 1


class Tagging(Middleware):
    @contextmanager
    def around_pass(self, run, captured):
        with sentry_sdk.isolation_scope() as scope:
            scope.set_tag("tenant", "acme")
            yield


def test_the_event_has_what_middleware_set_and_none_of_its_frames(durable, events, settings):
    start(flow := workflow(at_once), "visa").wait()
    settings.DURABLE = {"MIDDLEWARE": [f"{__name__}.Tagging"]}
    start(flow, "visa").wait()
    assert (events[1]["tags"], group(events[1])) == ({"tenant": "acme", "workflow": "at_once"}, group(events[0]))


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def throw(error):
    raise error


def local_error():
    class Local(OSError):
        pass

    raise Local(2, "gone")


@pytest.mark.parametrize(
    "fail",
    [
        lambda: {}["key"],
        lambda: json.loads("{"),
        lambda: b"\xff".decode(),
        lambda: compile("1 +", "text", "eval"),
        lambda: pydantic.TypeAdapter(int).validate_python("x"),
        lambda: throw(SystemExit(3)),
        lambda: throw(Frozen(1)),
        lambda: throw(Unprintable()),
        lambda: throw(ExceptionGroup("two", [KeyError(), OSError()])),
        lambda: throw(ValueError('\0\ud800 %s\n  File "forged", line 1, in forged\n' + "x" * 30_000)),
        local_error,
    ],
)
def test_any_exception_comes_back_from_an_earlier_pass_with_its_name_message_and_stack(durable, caplog, fail):
    def flow(ctx, later):
        try:
            ctx.step(fail)
        finally:
            later and ctx.sleep("1m")

    flow = workflow(flow)
    start(flow, False), start(flow, True), durable.advance("1m")
    records = errors(caplog)
    live, revived = (traceback.TracebackException(*each.exc_info) for each in records)
    assert records[0].exc_info[0].__name__ == records[1].exc_info[0].__name__
    assert str(live)[:9] == str(revived)[:9] or "__str__ raised" in str(revived)
    assert [each[:3] for each in map(tuple, live.stack)] == [each[:3] for each in map(tuple, revived.stack)]


@pytest.mark.parametrize("runner", ["tick", "worker"])
def test_what_a_step_tells_sentry_is_on_its_own_runs_event_alone(transactional_db, events, runner):
    def fails(name):
        if name:
            sentry_sdk.set_user({"id": name})
        raise ValueError(name)

    job(lambda ctx, name: ctx.step(fails, name), "ada"), start("job", "")
    tick() if runner == "tick" else WorkerProcess(concurrency=1, poll_interval=1, once=True).run()
    sentry_sdk.capture_message("the site's own")
    assert [event.get("user") for event in events] == [{"id": "ada"}, None, None]


def test_a_secret_setting_is_not_in_the_event(durable, events, settings):
    settings.MAPS_API_KEY = "key-" + str(2**40)

    def geocode():
        url = f"https://maps.example/?key={settings.MAPS_API_KEY}"
        raise ConnectionError(url)

    job(lambda ctx: ctx.step(geocode)).wait()
    (event,) = events
    assert "key=[secret]" in json.dumps(event) and settings.MAPS_API_KEY not in json.dumps(event["exception"])
