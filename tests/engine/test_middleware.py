"""DURABLE["MIDDLEWARE"]: what is captured reaches every step, and no middleware can lose work."""

import contextvars
import threading
from contextlib import contextmanager, suppress
from functools import partial

import pytest
from asgiref.sync import async_to_sync
from django.core.management import call_command
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext
from django.utils import timezone, translation
from django_q.models import OrmQ

from django_durable import (
    Limit,
    PayloadError,
    astart,
    get_run,
    retry,
    schedule,
    signal_with_start,
    start,
    step,
    tick,
    workflow,
)
from django_durable.middleware import LocaleMiddleware, Middleware
from django_durable.models import Run
from django_durable.runs import captures
from tests.app.flows.tenants import Tenants, as_tenant, locale, look
from tests.app.flows.worker import mark
from tests.helpers.processes import PATIENCE, eventually, in_thread
from tests.helpers.shorthand import job, marks

BOTH = ["tests.app.flows.tenants.Tenants", "django_durable.middleware.LocaleMiddleware"]
ACME = "acme de Asia/Tokyo"


@pytest.fixture
def install(settings, monkeypatch):
    def use(*classes):
        for each in classes:
            monkeypatch.setitem(globals(), each.__name__, each)
        settings.DURABLE = {**settings.DURABLE, "MIDDLEWARE": [f"{__name__}.{each.__name__}" for each in classes]}

    return use


@pytest.fixture
def both(settings):
    settings.DURABLE = {**settings.DURABLE, "MIDDLEWARE": BOTH}


@contextmanager
def in_acme(name="acme"):
    with as_tenant(name), translation.override("de"), timezone.override("Asia/Tokyo"):
        yield


def errors(caplog):
    return [each.exc_info[1] for each in caplog.records if each.levelname == "ERROR"]


def around(hook, body):
    return type("Custom", (Middleware,), {hook: contextmanager(lambda self, subject, captured: body())})


def test_threads_that_load_the_middleware_at_once_get_the_same_instance(install):
    both_are_loading = threading.Barrier(2, timeout=PATIENCE)

    class Slow(Middleware):
        def __init__(self):
            both_are_loading.wait()

    install(Slow)
    first, second = in_thread(captures.layers), in_thread(captures.layers)
    assert first.result(PATIENCE) == second.result(PATIENCE) == captures.layers()


ON_ITS_OWN = pytest.mark.django_db(transaction=True)


@pytest.mark.parametrize("runner", ["kit", *(pytest.param(each, marks=ON_ITS_OWN) for each in ("tick", "worker"))])
def test_every_kind_of_step_has_the_starters_tenant_and_locale_in_children_and_new_generations(runner, both, request):
    request.getfixturevalue("durable" if runner == "kit" else "db")
    with in_acme():
        run = start("looks_everywhere", True)
    plain = start("looks_everywhere", True)
    request.getfixturevalue("worker")(durable={"MIDDLEWARE": BOTH}) if runner == "worker" else tick()
    assert run.wait("45s").result == [ACME] * 16
    assert plain.wait("45s").result == [look()] * 16 and "de" not in look()


def test_a_cluster_has_them_too_and_reports_a_refusal_once(both, spawn, settings, tmp_path, caplog):
    with in_acme():
        run = start("looks_remotely")
    with in_acme(str(tmp_path / "late")):
        refused = start("looks_remotely")
    failing = start("fails_remotely")
    config = {**settings.Q_CLUSTER, "workers": 1, "poll": 0.05}
    logging = {"version": 1, "disable_existing_loggers": False}
    cluster = spawn("qcluster", settings={"Q_CLUSTER": config, "LOGGING": logging}, durable={"MIDDLEWARE": BOTH})

    def try_again():
        Run.objects.filter(status="blocked").update(due_at=0)
        tick()
        eventually(lambda: not OrmQ.objects.exists())

    try_again(), try_again()
    assert (run.wait(0).result, failing.wait(0).status, get_run(refused.id).status) == (ACME, "failed", "blocked")
    assert (cluster.output.count("blocked: "), cluster.output.count("\nLookupError: no such tenant")) == (2, 1)
    (error,) = errors(caplog)
    assert (type(error), error.__traceback__.tb_frame.f_code.co_name) == (ZeroDivisionError, "divide_remotely")
    (tmp_path / "late").touch()
    try_again(), try_again()
    assert refused.wait(0).result.startswith(str(tmp_path))


def test_each_way_to_start_a_run_captures(durable, both):
    looks = workflow(name="job", cron="@daily")(lambda ctx: ctx.step(look))
    durable.drain()
    with in_acme():
        async_to_sync(astart)(looks)
        signal_with_start(looks, run_id="one", token="go")
        durable.advance("1 day")
    assert [each.result for each in Run.objects.all()] == [ACME] * 3


def test_they_nest_in_order_around_passes_and_real_attempts_only(durable, install):
    seen = []

    class Outer(Middleware):
        def capture(self):
            return {"by": type(self).__name__}

        @contextmanager
        def around_pass(self, run, captured):
            seen.append(f"{captured['by']} {run.workflow}({run.input})")
            yield
            seen.append("out")

        @contextmanager
        def around_step(self, step, captured):
            seen.append(f"{captured['by']} {step.workflow}.{step.name}#{step.attempt}")
            yield

    install(Outer, type("Inner", (Outer,), {}))
    job(lambda ctx, n: [ctx.step(look), ctx.sleep("1h")], 7)
    durable.advance("1h")
    passes = ["Outer job(7)", "Inner job(7)"]
    assert seen == [*passes, "Outer job.look#1", "Inner job.look#1", "out", "out", *[*passes, "out", "out"] * 2]


@pytest.mark.parametrize("hook", ["around_pass", "around_step"])
@pytest.mark.parametrize("kind", [LookupError, SystemExit])
def test_one_that_raises_on_the_way_in_blocks_the_run_until_it_works(durable, install, caplog, hook, kind):
    broken = [True]

    def body():
        if broken:
            raise kind("no such tenant")
        yield

    def flow(ctx):
        ctx.compensate(mark, "undone")
        with suppress(Exception):
            ctx.parallel([partial(ctx.step, mark, "done")])

    install(around(hook, body))
    run = job(flow)
    durable.advance("3h")
    assert (run.wait().status, marks()) == ("blocked", [])
    assert run.error.startswith(f"{__name__}.Custom.{hook}() raised {kind.__name__}: no such tenant")
    assert [type(each) for each in errors(caplog)] == [kind]
    broken.clear()
    durable.advance("1h")
    assert (run.wait().status, marks(), run.checkpoints.get(name="mark").attempts) == ("completed", ["done"], 1)


@pytest.mark.parametrize("hook", ["around_pass", "around_step"])
@pytest.mark.parametrize("options", [{}, {"atomic": True}, {"timeout": "30s"}], ids=str)
def test_one_that_raises_on_the_way_out_is_logged_and_loses_nothing(transactional_db, install, caplog, hook, options):
    def body():
        yield
        raise LookupError("cannot leave")

    install(around(hook, body))
    run = job(lambda ctx: ctx.step(step(retries=2, **options)(lambda: mark("done") or 5)))
    tick()
    assert (run.wait(0).status, marks(), list(map(str, errors(caplog)))) == ("completed", ["done"], ["cannot leave"])


@pytest.mark.parametrize("hook", ["around_pass", "around_step"])
@pytest.mark.parametrize("replaces", [False, True])
def test_one_that_swallows_or_replaces_an_exception_changes_no_outcome(durable, install, hook, replaces):
    seen = []

    def body():
        try:
            yield
        except BaseException as error:
            seen.append(type(error))
            if replaces:
                raise KeyError from None

    install(around(hook, body))
    run = job(lambda ctx: [ctx.sleep("1h"), ctx.step(divmod, 1, 0)])
    durable.advance("1h")
    # The test kit replays a run that has ended.
    times = 2 if hook == "around_pass" else 1
    assert (run.wait().status, "ZeroDivisionError" in run.error, seen) == ("failed", True, [ZeroDivisionError] * times)


@pytest.mark.parametrize("hook", ["around_pass", "around_step"])
def test_a_run_that_one_blocks_keeps_its_own_slot_of_a_limit_and_frees_its_steps(durable, install, hook):
    refusals = [LookupError()]

    def body():
        if refusals:
            raise refusals.pop()
        yield

    install(around(hook, body))
    limited = step(limit=Limit("calls", concurrency=1))(lambda name: mark(name))
    flow = workflow(name="job", limit=Limit("turns", concurrency=1))(lambda ctx, name: ctx.step(limited, name))
    start(flow, "first"), start(flow, "second"), durable.drain()
    start(workflow(name="other")(lambda ctx: ctx.step(limited, "other"))).wait()
    durable.advance("1m")
    assert marks() == ["other", "first", "second"]


def test_those_outside_one_that_raises_are_left(durable, install):
    install(Tenants, type("Forgetful", (Middleware,), {"around_step": lambda *given: None}))
    with as_tenant("acme"):
        run = job(lambda ctx: ctx.step(look))
    assert "Return a context manager" in run.wait().error and look().startswith("None")


@pytest.mark.parametrize("hook", ["around_pass", "around_step"])
def test_one_that_holds_a_transaction_open_is_refused(durable, install, hook):
    install(type("Atomic", (Middleware,), {hook: lambda *given: transaction.atomic()}))
    run = job(lambda ctx: ctx.step(mark, "done")).wait()
    assert (run.status, "@step(atomic=True)" in run.error, marks()) == ("blocked", True, [])


def test_a_query_that_fails_in_one_does_not_break_the_tests_transaction(durable, install):
    def body():
        yield connection.cursor().execute("SELECT * FROM nowhere")

    install(around("around_step", body))
    assert "nowhere" in job(lambda ctx: ctx.step(look)).wait().error


@pytest.mark.parametrize("hook", ["around_pass", "around_step"])
def test_a_search_path_that_one_sets_hides_no_table_from_the_engine(postgres_only, transactional_db, install, hook):
    def search_path():
        with connection.cursor() as cursor:
            cursor.execute("SHOW search_path")
            return cursor.fetchone()[0]

    def body():
        yield connection.cursor().execute("SET search_path TO acme")

    install(around(hook, body))
    run, before = job(lambda ctx: [ctx.step(search_path), ctx.step(step(atomic=True)(search_path))]), search_path()
    tick()
    assert (run.wait(0).result, search_path()) == (["acme", "acme"], before)


def test_what_one_does_not_undo_stays_within_the_pass(durable, install):
    variable = contextvars.ContextVar("tenant", default=None)

    def body():
        yield variable.set("acme")

    install(around("around_pass", body))
    assert (job(lambda ctx: variable.get()).wait().result, variable.get()) == ("acme", None)


@pytest.mark.parametrize(
    ("capture", "error", "words"),
    [
        (lambda self: {}["tenant"], KeyError, "tenant"),
        (lambda self: {1}, PayloadError, r"Bad\.capture\(\)"),
        (lambda self: "x" * 16_383, PayloadError, r"16,384 bytes.*Bad\.capture\(\)"),
    ],
)
def test_a_capture_that_fails_is_the_starters_error(db, install, capture, error, words):
    install(type("Bad", (Middleware,), {"capture": capture}))
    with pytest.raises(error, match=words):
        start("looks_async")
    assert not Run.objects.exists()


def test_a_schedules_runs_have_the_tenant_of_whoever_made_it(durable, both):
    looks = workflow(name="job")(lambda ctx: ctx.step(look))
    for name in ("acme", "tiny"):
        with in_acme(name):
            schedule(name, looks, every="1h")
    durable.advance("1h")
    assert [each.result for each in Run.objects.order_by("id")] == [ACME, ACME.replace("acme", "tiny")]


def test_a_capture_that_fails_on_a_schedule_blocks_that_run_until_it_works(durable, install):
    queries = ["SELECT * FROM nowhere"]

    class Fragile(Tenants):
        def capture(self):
            return [connection.cursor().execute(each) for each in queries] or "acme"

    install(Fragile)
    workflow(name="job", cron="@daily")(lambda ctx: ctx.step(look))
    durable.advance("1 day")
    run = Run.objects.get()
    assert (run.status, "nowhere" in run.error) == ("blocked", True)
    queries.clear(), retry(run.id)
    assert run.wait().result.startswith("acme")


def test_a_run_from_before_a_middleware_has_none_and_one_that_has_moved_keeps_its_key(durable, install):
    early = start(looks := workflow(name="job")(lambda ctx: ctx.step(look)))
    install(Tenants, LocaleMiddleware)
    with in_acme():
        run = start(looks)
    install(type("Moved", (Tenants,), {"key": f"{__name__}.Tenants"}), LocaleMiddleware)
    assert (early.wait().result, run.wait().result) == (look(), ACME)


def test_a_workflow_may_change_its_steps_locale_and_a_step_only_its_own(durable, both):
    def flow(ctx):
        ctx.step(translation.activate, "es")
        first = ctx.step(locale)
        with translation.override("fr"):
            return first, ctx.step(locale)

    with translation.override("de"), timezone.override(timezone.get_fixed_timezone(-210)):
        run = job(flow)
    assert run.wait().result == ["de -0330", "fr -0330"]


def test_check_replays_a_run_in_its_locale(durable, both):
    with in_acme():
        job(lambda ctx: ctx.wait_for_signal(locale()))
    durable.drain()
    call_command("durable", "check")


def test_a_start_and_a_pass_make_no_more_queries_with_middleware(durable, install):
    flow = workflow(name="job")(lambda ctx: ctx.step(look))

    def queries():
        with CaptureQueriesContext(connection) as made:
            start(flow), durable.drain()
        return len([each for each in made if "SAVEPOINT" not in str(each["sql"])])

    without = queries()
    install(LocaleMiddleware)
    assert queries() == without
