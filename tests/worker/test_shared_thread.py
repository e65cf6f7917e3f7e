"""Passes share one thread. None sees what another has set, and users' other code does not hold that thread up."""

import asyncio
import logging
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import sentry_sdk
from asgiref.local import Local
from django.db import connection
from django.utils import translation
from opentelemetry import baggage, context

from django_durable import get_run, signal, start, workflow
from django_durable.lifecycle import run_ended
from django_durable.middleware import LocaleMiddleware, Middleware
from django_durable.models import Run
from tests.app.flows.neighbours import ask
from tests.helpers.processes import PATIENCE, eventually
from tests.worker.helpers import all_complete, running

pytestmark = pytest.mark.django_db(transaction=True)

SHARED = "durable-workflows"
# Workflows reach these through plain functions, so the worker cannot tell from their code that they use them.
hidden = SimpleNamespace(local=threading.local(), asgi=Local())

STATES = {
    "threading.local": (lambda name: setattr(hidden.local, "x", name), lambda: getattr(hidden.local, "x", None)),
    "asgiref.Local": (lambda name: setattr(hidden.asgi, "x", name), lambda: getattr(hidden.asgi, "x", None)),
    "connection": (lambda name: setattr(connection, "x", name), lambda: getattr(connection, "x", None)),
    "translation": (translation.activate, lambda: {"en-us": None}.get(got := translation.get_language(), got)),
    "sentry": (lambda name: sentry_sdk.set_tag("x", name), lambda: sentry_sdk.get_isolation_scope()._tags.get("x")),
    "opentelemetry": (lambda name: context.attach(baggage.set_baggage("x", name)), lambda: baggage.get_baggage("x")),
}


@pytest.mark.parametrize("kind", STATES)
def test_what_workflow_code_sets_reaches_its_own_steps_and_no_other_run(kind):
    put, get = STATES[kind]
    ran = []

    def look(run_id, number):
        ran.append((run_id, number))
        return get()

    @workflow
    def sets(ctx, name):
        before = get()
        put(name)
        return [before, *(ctx.step(look, ctx.run_id, number) for number in range(2)), get()]

    @workflow
    def only_looks(ctx):
        return [ctx.step(look, ctx.run_id, 0), get(), ctx.step(look, ctx.run_id, 1), get()]

    expected = {start(only_looks).id: [None] * 4 for _ in range(6)}
    for name in ["de", "fr", "es"] * 4:
        expected |= {start(sets, name).id: [None, name, name, name], start(only_looks).id: [None] * 4}
    with running(4):
        all_complete()
    assert {run.id: run.result for run in Run.objects.all()} == expected
    assert len(ran) == len(set(ran))


def test_a_step_that_fails_while_its_pass_is_moved_does_not_run_again():
    attempts, touch = [], STATES["threading.local"][0]

    def charge():
        attempts.append(1)
        eventually(Run.objects.filter(workflow="touches", status="completed").exists)
        raise ValueError("declined")

    charges = workflow(name="declines")(lambda ctx: ctx.step(charge))
    touches = workflow(name="touches")(lambda ctx: touch("x"))
    with running(2):
        run = start(charges)
        eventually(lambda: attempts)
        start(touches)
        assert "declined" in run.wait("45s").error
    assert attempts == [1]


def thread_name():
    return threading.current_thread().name


def test_only_passes_that_may_block_get_a_thread_of_their_own():
    lock, holder = threading.Lock(), SimpleNamespace(lock=threading.RLock())

    @workflow
    def locks(ctx):
        with lock:
            return ctx.step(abs, 1) and thread_name()

    @workflow
    def locks_through_attribute(ctx):
        with holder.lock:
            return ctx.step(abs, 1) and thread_name()

    @workflow
    def measures(ctx):
        with ctx.unguarded():
            return Run.objects.exists() and thread_name()

    plain = workflow(name="plain")(lambda ctx: thread_name())
    hides = workflow(name="hides")(lambda ctx: hidden.measure(ctx))
    hidden.measure = measures
    runs = [start(each) for each in (plain, plain, locks, locks_through_attribute, measures, hides)]
    Run.objects.filter(pk=runs[1].id).update(format=2)
    with running(4):
        all_complete()
    assert [get_run(run.id).result == SHARED for run in runs] == [True, False, False, False, False, False]


def test_a_session_that_workflow_code_has_set_up_lasts_for_its_steps(postgres_only):
    """A function may change the session in a way that no statement shows."""
    ask("CREATE OR REPLACE FUNCTION become() RETURNS text LANGUAGE sql AS $$SELECT set_config('a.b', 'acme', false)$$")

    @workflow
    def as_tenant(ctx):
        with ctx.unguarded():
            ask("SELECT become()")
        return [ctx.step(ask, "SELECT current_setting('a.b', true) FROM pg_sleep(0.06)") for _ in range(2)]

    with running(2):
        assert start(as_tenant).wait("45s").result == ["acme", "acme"]


class Undeclared(Middleware):
    @contextmanager
    def around_pass(self, run, captured):
        yield


class Declared(Undeclared):
    uses_only_context_variables = True


class OverridesLocale(LocaleMiddleware):
    around_pass = Undeclared.around_pass


class OnlyCaptures(Middleware):
    def capture(self):
        return 1


class Mistaken(Declared):
    uses_only_context_variables = True

    @contextmanager
    def around_pass(self, run, captured):
        Run.objects.exists()
        yield


@pytest.mark.parametrize(
    ("kind", "shares"),
    [(Undeclared, False), (Declared, True), (OverridesLocale, False), (OnlyCaptures, True), (Mistaken, False)],
)
def test_middleware_shares_the_thread_only_if_it_says_so(settings, kind, shares):
    settings.DURABLE = {**getattr(settings, "DURABLE", {}), "MIDDLEWARE": [f"{__name__}.{kind.__name__}"]}
    run = start(workflow(name="plain")(lambda ctx: thread_name()))
    with running(2):
        assert (run.wait("45s").result == SHARED) == shares
    assert get_run(run.id).crashes == 0


@pytest.mark.parametrize("where", ["log handler", "ctx.logger", "receiver"])
def test_users_other_code_runs_in_another_thread(where, request):
    threads, release = [], threading.Event()

    def hold(*args, run=None, **kwargs):
        threads.append(thread_name())
        Run.objects.exists()
        release.wait(PATIENCE)

    class Holds(logging.Handler):
        def handle(self, record):
            if getattr(record, "run_id", None) == "slow":
                hold()

    if where == "receiver":
        run_ended.connect(receiver := lambda run, **kwargs: run.id == "slow" and hold())
        request.addfinalizer(lambda: run_ended.disconnect(receiver))
    else:
        source = logging.getLogger("django_durable" if where == "log handler" else "django_durable.workflow")
        level = source.level
        source.addHandler(handler := Holds()), source.setLevel(logging.INFO)
        request.addfinalizer(lambda: (source.removeHandler(handler), source.setLevel(level)))
    job = workflow(name="job")(lambda ctx: ctx.logger.info("Hello") or thread_name())
    with running(2):
        start(job, run_id="slow")
        eventually(lambda: threads)
        assert start(job).wait("45s").result == SHARED
        release.set()
        all_complete()
    assert SHARED not in threads and get_run("slow").result == SHARED


def test_async_workflows_keep_their_own_generator_hooks():
    closed = []

    @workflow
    async def breaks_early(ctx, number):
        async def numbers():
            try:
                yield await ctx.step(abs, number)
            finally:
                await ctx.step(closed.append, number)

        await ctx.step(abs, 0)
        async for _ in numbers():
            break
        await asyncio.sleep(0.01)
        return await ctx.wait_for_signal(ctx.run_id)

    for number in range(20):
        signal(start(breaks_early, number).id)
    with running(4):
        all_complete()
    assert sorted(closed) == list(range(20))
