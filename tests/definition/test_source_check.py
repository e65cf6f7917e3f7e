"""The system check finds the clock and random numbers in workflow code, and nowhere else."""

import importlib
import sys
import textwrap
from uuid import uuid4

import pytest
from django.core.checks import run_checks

from django_durable import get_run, rewind, start
from django_durable.models import Run
from tests.helpers.shorthand import job

HEADER = """\
import datetime as dt, os, random, secrets, time, uuid
from datetime import date, datetime
from functools import partial, wraps
from random import shuffle
from time import sleep as pause
from django.utils import timezone
from django_durable import step, workflow

def helper(ctx, value=None):
    return timezone.now()  # helper

def by_keyword(value, *, context):
    return nested_helper(context)

def nested_helper(c):
    return uuid.uuid4()  # nested_helper

def a_step(*args):
    return timezone.now()

class Billing:
    def run(self, ctx):
        return self.charge(ctx)

    def charge(self, ctx):
        return time.time()  # charge

class Saga:
    def __init__(self, ctx):
        self.ctx = ctx

    def run(self):
        return self.ctx.step(self.as_a_step), self.wait()

    def wait(self):
        return time.time()  # wait

    def as_a_step(self):
        return time.time()

def as_step(fn):
    @wraps(fn)
    def call(ctx, *args):
        return ctx.step(fn, *args)
    return call

@as_step
def stamp(value):
    return timezone.now()

@workflow
def inner(ctx):
    return random.random()  # inner

@workflow(name="job")
def job(ctx):
"""


@pytest.fixture
def findings(tmp_path, monkeypatch):
    """Returns the lines that the check reports for a workflow with this body."""
    monkeypatch.syspath_prepend(tmp_path)
    name = f"flows_{uuid4().hex}"

    def check(body):
        source = HEADER + textwrap.indent(textwrap.dedent(body).strip(), "    ") + "\n"
        (tmp_path / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        importlib.import_module(name)
        errors = [each for each in run_checks(tags=["durable"]) if '"job"' in each.msg]
        assert all(each.id == "django_durable.E009" and each.is_serious() for each in errors)
        return [source.splitlines()[int(each.msg.split(".py:")[1].split()[0]) - 1].strip() for each in errors]

    yield check
    sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "line",
    [
        "deadline = timezone.now()",
        "timezone.localdate()",
        "datetime.now(dt.UTC)",
        "dt.datetime.utcnow()",
        "date.today()",
        "time.time()",
        "time.monotonic()",
        "time.strftime('%Y')",
        "pause(1)",
        "random.choice([1, 2])",
        "shuffle([])",
        "random.Random().random()",
        "secrets.token_hex()",
        "os.urandom(4)",
        "uuid.uuid4()",
        "ctx.step(a_step, timezone.now())",
        "ctx.step(partial(a_step, time.time()))",
        "ctx.step(lambda at=time.time(): at)",
        "[uuid.uuid4() for _ in range(3)]",
        "sorted([1], key=lambda _: random.random())",
        "ctx.parallel([lambda: time.time()])",
        "ctx.race({key: lambda: time.time() for key in 'ab'})",
        "(lambda: time.time())()",
        "from time import time as clock; clock()",
        "now = timezone.now; now()",
    ],
)
def test_it_names_the_line(findings, line):
    assert findings(line) == [line]


@pytest.mark.parametrize(
    ("body", "where"),
    [
        ("helper(ctx)", "helper"),
        ("alias = ctx\nhelper(alias)", "helper"),
        ("by_keyword(1, context=ctx)", "nested_helper"),
        ("ctx.parallel([partial(helper, ctx, each) for each in 'ab'])", "helper"),
        ("branches = [lambda: helper(ctx)]\nctx.parallel(branches)", "helper"),
        ("Billing().run(ctx)", "charge"),
        ("billing = Billing()\nbilling.charge(ctx)", "charge"),
        ("inner(ctx)", "inner"),
        ("Saga(ctx).run()", "wait"),
        ("def local():\n    return time.time()  # local\nlocal()", "local"),
        ("def branch():\n    ctx.sleep_until(timezone.now())  # branch\nreturn [branch]", "branch"),
    ],
)
def test_it_follows_ctx_into_helpers_and_branches(findings, body, where):
    assert [line.rpartition("# ")[2] for line in findings(body)] == [where]


@pytest.mark.parametrize(
    "body",
    [
        "ctx.step(timezone.now)",
        "ctx.step(a_step, ctx.run_id)",
        "ctx.step(lambda: timezone.now())",
        "ctx.step(lambda: [ctx.run_id, time.time()])",
        "ctx.step(lambda: helper(ctx))",
        "ctx.step(partial(helper, ctx))",
        "ctx.compensate(lambda: time.sleep(1))",
        "def local():\n    ctx.logger.info('%s', time.time())\nctx.step(local)",
        "@step(retries=1)\ndef local():\n    return uuid.uuid4()\nctx.step(local)",
        "ctx.parallel([partial(ctx.step, lambda: time.time()), lambda: ctx.step(lambda: time.time())])",
        "ctx.start_child(inner)",
        "stamp(ctx, 1)",
        "with ctx.unguarded():\n    helper(ctx, time.time())",
        "random = ctx.random()\nrandom.choice([1])",
        "ctx.random().shuffle([])",
        "random.Random(1).random()",
        "uuid.uuid5(uuid.NAMESPACE_URL, 'a'), uuid.UUID(int=1), secrets.compare_digest('a', 'a')",
        "timezone.localtime(ctx.now()), time.gmtime(0), datetime(2030, 1, 1).time(), ctx.now().date()",
    ],
)
def test_it_leaves_right_code_alone(findings, body):
    assert findings(body) == []


def test_it_follows_an_import_within_the_workflow(findings, tmp_path):
    (tmp_path / "late_billing.py").write_text("import time\ndef charge(ctx):\n    time.time()\n")
    assert len(findings("from late_billing import charge\ncharge(ctx)")) == 1
    del sys.modules["late_billing"]


def test_a_run_that_starts_anyway_is_blocked_before_any_step(durable, findings):
    findings("ctx.step(int)\nreturn timezone.now()")
    run = start("job").wait()
    assert (run.status, run.checkpoints.count()) == ("blocked", 0)
    assert f".py:{HEADER.count(chr(10)) + 2} reads the clock outside a step" in run.error and "ctx.now()" in run.error


def test_a_run_of_an_earlier_format_is_not(durable, findings):
    findings("return timezone.now().year")
    run = start("job")
    Run.objects.update(format=2)
    assert run.wait().status == "completed"


def test_random_numbers_are_the_same_on_every_replay_and_differ_elsewhere(durable):
    seen = []

    def draws(ctx, again):
        numbers = [ctx.random().random(), ctx.random().random()]
        numbers += ctx.parallel([lambda: ctx.random().random()] * 2)
        seen.append(tuple(numbers))
        ctx.sleep("1h", name="nap")
        if again:
            ctx.continue_as_new(False)

    run = job(draws, True)
    durable.drain()
    rewind(run.id, "nap")
    durable.advance("1h")
    start("job", False)
    durable.drain()
    assert seen[:3] == [seen[0]] * 3 and len(seen) == 5
    assert len({number for numbers in seen for number in numbers}) == 12
    assert get_run(run.id).checkpoints.count() == 1


def test_an_async_workflow_may_await_its_random_numbers_or_not(durable):
    async def draws(ctx):
        return [ctx.random().random(), (await ctx.random()).random()]

    assert len(set(job(draws).wait().result)) == 2
