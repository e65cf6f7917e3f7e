"""A run's page replays the workflow to show each call's arguments and line."""

import asyncio
import logging
import shutil
import sysconfig
import threading
import time
from collections import UserDict
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import partial
from types import SimpleNamespace
from uuid import UUID

import pytest
from django.utils.functional import SimpleLazyObject
from django.utils.log import AdminEmailHandler
from django.views.decorators.debug import sensitive_variables
from hypothesis import given
from hypothesis import strategies as st

from django_durable import start, workflow
from django_durable.admin import timeline
from django_durable.db import files
from django_durable.engine import schemas
from django_durable.features.exports import page_replay
from django_durable.features.exports.masked_arguments import MaskedArguments, draft_of_call
from django_durable.models import Run
from tests.app.models import Mark
from tests.helpers.admin import page_of, text_of
from tests.helpers.markers import cells, configure

SECRET = "hunter2hunter2"


def charge(order, amount):
    if order == "order-3":
        raise ValueError("declined")


def send(*anything, **more):
    pass


def log_in(name, password):
    pass


@sensitive_variables("card")
def pay(card, amount):
    pass


@sensitive_variables()
async def pay_later(card):
    pass


@dataclass
class Account:
    name: str
    api_key: str


def shown(fn, *args):
    writer = MaskedArguments()
    return writer.written(draft_of_call(writer.learn_call(fn, args, {})))


def problem_on(page):
    return page.context["timeline"]["replay_problem"]


def arguments_on(page):
    return [row["call"].arguments for row in page.context["timeline"]["rows"] if "call" in row]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_failed_call_in_a_loop_is_shown_with_its_arguments_and_line(durable, admin_client, is_async):
    def bills(ctx):
        for number in range(5):
            ctx.step(charge, f"order-{number}", amount=number)

    async def bills_async(ctx):
        for number in range(5):
            await asyncio.gather(ctx.step(charge, f"order-{number}", amount=number))

    fn = bills_async if is_async else bills
    start(workflow(fn), run_id="r").wait()
    stored = sorted(cells())
    page = admin_client.get(page_of("r"))
    assert arguments_on(page) == [f"order='order-{number}', amount={number}" for number in range(4)]
    banner = text_of(page).partition("Timeline")[0]
    assert "It failed at 4. charge (order='order-3', amount=3)" in banner
    assert f"{__file__.rpartition('/')[2]}:{fn.__code__.co_firstlineno + 2}" in banner and "ctx.step(charge" in banner
    assert sorted(cells()) == stored


def test_secrets_are_masked_in_arguments_and_lines(durable, admin_client, settings):
    settings.PAYMENT_API_KEY = "sk_live_0123456789"

    @workflow
    def child(ctx, name, password):
        pass

    @sensitive_variables("pin")
    def unlock(ctx):
        pin = {"digits": "9-8-7-6"}
        ctx.parallel([partial(ctx.step, send, f"PIN {pin['digits']}", "door")])

    @workflow
    def secretive(ctx):
        ctx.step(log_in, "ann", "hunter2hunter2")
        ctx.step(partial(pay, SECRET), 5)
        ctx.step(pay_later, SECRET)
        ctx.step(send, {"Authorization": SECRET, "to": "<b>"}, Account("ann", SECRET), token=SECRET)
        ctx.step(send, "x" * 190 + settings.PAYMENT_API_KEY)
        ctx.start_child(child, "ann", SECRET)
        ctx.start_child("child", "bob", "hunter2-bob")
        unlock(ctx)

    assert start(secretive, run_id="r").wait().status == "completed"
    page = admin_client.get(page_of("r"))
    assert arguments_on(page) == [
        "name='ann', password=[secret]",
        "card=[secret], amount=5",
        "card=[secret]",
        "{'Authorization': [secret], 'to': '<b>'}, Account(name='ann', api_key=[secret]), token=[secret]",
        f"'{'x' * 190}[secret]'",
        "name='ann', password=[secret]",
        "name='bob', password=[secret]",
        "'PIN [secret]', 'door'",
    ]
    assert "ctx.parallel(" in page.context["timeline"]["rows"][-1]["call"].line
    assert not any(each in page.text for each in ("hunter2", "sk_live", "9-8-7-6", "'<b>'"))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (SimpleNamespace(password=SECRET), "SimpleNamespace(password=[secret])"),
        ({f"redis://:{SECRET}@cache": 1}, "{'redis://:[secret]@cache': 1}"),
        (ValueError(SECRET), "<ValueError>"),
        (f"postgres://ann:{SECRET}@db/shop", "'postgres://ann:[secret]@db/shop'"),
        ({"url": f"/?k={SECRET}", "token": SECRET}, "{'url': '/?k=[secret]', 'token': [secret]}"),
        ([SECRET.encode(), [*range(20), {"token": SECRET}]], f"[[secret], {str([*range(20)])[:-1]}, …]]"),
        ([("Authorization", SECRET)], "[('Authorization', [secret])]"),
        ((date(2030, 1, 2), b"x", 1.5, None, (True,)), "(datetime.date(2030, 1, 2), b'x', 1.5, None, (True,))"),
    ],
)
def test_a_secret_within_a_value_is_masked(value, expected):
    assert shown(send, value) == expected


def test_a_secret_field_of_an_attrs_class_is_masked():
    login = pytest.importorskip("attrs").make_class("Login", ["name", "password"])
    assert shown(send, login("ann", SECRET)) == "Login(name='ann', password=[secret])"


def test_a_sensitive_variable_of_any_type_is_masked(durable, admin_client):
    @workflow
    @sensitive_variables("born", "door", "user")
    def registers(ctx):
        born = date(1970, 1, 2)
        door = SimpleNamespace(pin="9-8-7-6")
        user = UUID(int=77)
        ctx.step(send, born, [door], user, f"{born} {door.pin} {user} {user.hex}", date(1970, 1, 2))

    start(registers, run_id="r").wait()
    expected = "[secret], [[secret]], [secret], '[secret] [secret] [secret] [secret]', [secret]"
    assert arguments_on(admin_client.get(page_of("r"))) == [expected]


def test_a_secret_of_one_call_is_masked_in_the_others_which_show_values_as_they_were(durable):
    @workflow
    def pays(ctx):
        notes = [f"card {SECRET}"]
        ctx.step(send, notes)
        notes.append("paid")
        ctx.step(pay, SECRET, 5)
        ctx.step(send, notes)

    run = start(pays, run_id="r").wait()
    assert page_replay.calls_at(run, [1], 30).found[1].arguments == "['card [secret]']"
    assert page_replay.calls_at(run, [3], 30).found[3].arguments == "['card [secret]', 'paid']"


def test_showing_an_argument_makes_no_query(durable, admin_client):
    deployed = []

    def write(*anything):
        return str(Mark.objects.create().pk) if deployed else ""

    class Box:
        __repr__ = write

    class Count(int):
        __repr__ = write

    class Table(UserDict):
        def items(self):
            write()
            return []

    @workflow
    def boxes(ctx):
        ctx.step(send, Box(), Count(3))
        ctx.step(send, SimpleNamespace(inner=Table()))

    start(boxes, run_id="r").wait()
    deployed.append(True)
    page = admin_client.get(page_of("r"))
    assert arguments_on(page) == ["<Box>, 3"] and "queries the database" in problem_on(page)
    assert shown(send, SimpleLazyObject(write)) == "<SimpleLazyObject>"
    assert not Mark.objects.exists()


def test_an_async_workflows_sensitive_variables_are_masked(durable, admin_client):
    @workflow
    @sensitive_variables("code")
    async def verifies(ctx):
        code = 4711
        await ctx.step(send, code, 12)

    start(verifies, run_id="r").wait()
    assert arguments_on(admin_client.get(page_of("r"))) == ["[secret], 12"]


@given(
    st.recursive(
        st.builds(lambda before, after: before + SECRET + after, st.text(max_size=300), st.text(max_size=9)),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just(SECRET), inner) | st.tuples(inner),
        max_leaves=5,
    )
)
def test_a_secret_argument_is_masked_wherever_another_argument_repeats_it(value):
    assert "hunt" not in shown(log_in, value, SECRET)


@pytest.mark.parametrize("fault", ["loops", "swallows", "blocks", "raises", "writes", "writes in format 2", "differs"])
def test_the_page_opens_and_says_why_when_the_replay_fails(durable, admin_client, monkeypatch, fault):
    monkeypatch.setattr(timeline, "_REPLAY_SECONDS", 1.5 if fault in ("loops", "swallows", "blocks") else 30)
    if fault == "loops":
        monkeypatch.setattr(page_replay, "_UNWIND_SECONDS", 10)
    monkeypatch.setattr(page_replay, "_overrunning", {})
    released = threading.Event()
    deployed = []

    @workflow
    def changes(ctx):
        ctx.step(send, "first")
        while deployed and fault == "loops":
            pass
        while deployed and fault == "swallows" and not released.is_set():
            with suppress(BaseException):
                while not released.is_set():
                    pass
        if deployed and fault == "blocks":
            released.wait()
        if deployed and fault == "raises":
            raise KeyError("gone")
        if deployed and fault.startswith("writes"):
            with ctx.unguarded():
                Mark.objects.create()
        ctx.step(send, "other" if deployed and fault == "differs" else "second")

    start(changes, run_id="r").wait()
    deployed.append(True)
    if fault == "writes in format 2":
        Run.objects.update(format=2)
    try:
        page = admin_client.get(page_of("r"))
        again = admin_client.get(page_of("r"))
    finally:
        released.set()
    why = {"raises": "KeyError", "differs": "The replay stopped", "writes": "queries the database"}
    assert why.get(fault.split()[0], "longer than its limit of 1.5 s") in text_of(page)
    assert arguments_on(page) == ["'first'"] and not Mark.objects.exists()
    # Only code that cannot be interrupted keeps its thread, and then only one.
    assert ("has not ended yet" in again.text) == (fault in ("swallows", "blocks"))


@pytest.mark.parametrize("where", ["branch", "task"])
def test_a_loop_in_a_branch_or_a_task_is_ended_too(durable, monkeypatch, where):
    deployed = []

    def spin():
        while deployed:
            pass

    def in_branch(ctx):
        ctx.parallel([partial(ctx.step, send, 1), spin])
        ctx.step(send, 2)

    async def in_task(ctx):
        async def spins():
            spin()

        await asyncio.gather(ctx.step(send, 1), spins())
        await ctx.step(send, 2)

    start(workflow(in_branch if where == "branch" else in_task), run_id="r").wait()
    monkeypatch.setattr(page_replay, "_UNWIND_SECONDS", 10)
    deployed.append(True)
    try:
        calls = page_replay.calls_at(Run.objects.get(), [1, 2], 0.1)
        threads = [each.name for each in threading.enumerate()]
    finally:
        deployed.clear()
    assert "longer than" in calls.problem and "durable-page-replay" not in threads


def test_the_replay_runs_no_step_and_needs_the_code(durable, admin_client, redeploy):
    @workflow
    def marks(ctx):
        ctx.step(send, 1)
        ctx.wait_for_signal("go")
        ctx.step(lambda: Mark.objects.create().pk)

    run = start(marks, run_id="r")
    durable.drain()
    run.checkpoints.filter(kind="signal").update(status="completed", result="1", token="go", ended_at=0)
    assert arguments_on(admin_client.get(page_of("r"))) == ["1"]
    assert (Mark.objects.count(), run.checkpoints.count()) == (0, 2)
    redeploy(marks)
    assert "has no code for this version" in admin_client.get(page_of("r")).text


def test_a_long_history_is_replayed_only_on_request_and_only_for_viewers(durable, client, staff, monkeypatch):
    monkeypatch.setattr(timeline, "_ALWAYS_REPLAYED", 1)
    start(workflow(name="twice")(lambda ctx: [ctx.step(send, each) for each in (1, 2)]), run_id="r").wait()
    client.force_login(staff("nobody"))
    assert client.get(page_of("r"), {"arguments": ""}).status_code == 403
    client.force_login(staff("viewer", "view_run"))
    page = client.get(page_of("r"))
    assert arguments_on(page) == [] and 'href="?page=1&amp;arguments"' in page.text
    assert arguments_on(client.get(page_of("r"), {"arguments": ""})) == ["1", "2"]


def test_files_are_read_only_on_request_and_within_the_limit(durable, admin_client, settings, tmp_path, monkeypatch):
    storage = {"BACKEND": "django.core.files.storage.FileSystemStorage", "OPTIONS": {"location": tmp_path / "files"}}
    settings.STORAGES = {**settings.STORAGES, "large": storage}
    configure(settings, STORAGE="large")
    monkeypatch.setattr(page_replay, "_overrunning", {})

    def report(number):
        return str(number) * 300_000

    run = start(workflow(name="reports")(lambda ctx: len(ctx.step(report, 1) + ctx.step(report, 2))), run_id="r").wait()
    assert arguments_on(admin_client.get(page_of("r"), {"arguments": ""})) == ["number=1", "number=2"]

    released = threading.Event()
    reads = []
    with monkeypatch.context() as patch:
        patch.setattr(files, "read", lambda reference: reads.append(reference) or str(released.wait(30)))
        assert "Show arguments" in admin_client.get(page_of("r")).text and not reads
        problems = [page_replay.calls_at(run, [1], 0.05, may_read_files=True).problem for _ in range(2)]
        released.set()
        page_replay._overrunning["reports"].join()
    assert "longer than" in problems[0] and "not ended yet" in problems[1] and len(reads) == 1

    shutil.rmtree(tmp_path / "files")
    page_replay._recent.clear()
    assert "StorageError" in problem_on(admin_client.get(page_of("r"), {"arguments": ""}))


@pytest.mark.parametrize("change", ["append", "delete", "rename"])
def test_the_replay_reads_files_but_changes_none(durable, admin_client, tmp_path, change):
    file = tmp_path / "notes"
    file.write_text("x")
    deployed = []

    @workflow
    def notes(ctx):
        ctx.step(send, file.read_text()[0])
        with ctx.unguarded():
            if change == "append":
                with file.open("a") as opened:
                    opened.write("y")
            elif deployed and change == "delete":
                file.unlink()
            elif deployed:
                file.rename(tmp_path / "other")
        ctx.step(send, 2)

    assert start(notes, run_id="r").wait().status == "completed"
    file.write_text("x")
    deployed.append(True)
    page = admin_client.get(page_of("r"))
    assert (arguments_on(page), file.read_text()) == (["'x'"], "x") and "changes a file" in problem_on(page)


@pytest.mark.parametrize("is_async", [False, True])
def test_the_replay_logs_nothing(durable, admin_client, settings, mailoutbox, monkeypatch, is_async):
    settings.ADMINS = [("Ann", "ann@example.com")]
    logger = logging.getLogger(f"shop.{is_async}")
    monkeypatch.setattr(logger, "handlers", [AdminEmailHandler()])

    def complains(ctx):
        logger.error("Out of stock")
        ctx.step(send, 1)

    async def complains_async(ctx):
        logger.error("Out of stock")
        await ctx.step(send, 1)

    start(workflow(complains_async if is_async else complains), run_id="r").wait()
    mailoutbox.clear()
    assert arguments_on(admin_client.get(page_of("r"))) == ["1"] and not mailoutbox
    logger.error("Not in a replay")
    assert len(mailoutbox) == 1


def test_a_log_handler_writes_nothing_after_the_time_limit_either(durable, monkeypatch):
    class Stores(logging.Handler):
        def emit(self, record):
            Mark.objects.create()

    logger = logging.getLogger("shop.late")
    monkeypatch.setattr(logger, "handlers", [Stores()])
    monkeypatch.setattr(page_replay, "_UNWIND_SECONDS", 10)
    deployed = []

    def spin():
        while deployed:
            pass

    @workflow
    def logs_late(ctx):
        try:
            spin()
        except BaseException:
            logger.exception("Interrupted")
        ctx.step(send)

    run = start(logs_late).wait()
    deployed.append(True)
    assert "longer than" in page_replay.calls_at(run, [1], 0.2).problem and not Mark.objects.exists()


def test_an_unchanged_history_is_not_replayed_again(durable, admin_client):
    passes = []

    @workflow
    def rests_once(ctx):
        passes.append(1)
        ctx.step(send, 1)
        ctx.sleep("1h")
        ctx.step(send, 2)

    start(rests_once, run_id="r")
    durable.drain()
    passes.clear()
    assert [arguments_on(admin_client.get(page_of("r"))) for _ in range(2)] == [["1"], ["1"]] and len(passes) == 1
    durable.advance("2h")
    durable.drain()
    assert arguments_on(admin_client.get(page_of("r"))) == ["1", "2"]


@pytest.mark.parametrize("is_workflows_file", [False, True])
def test_a_library_is_not_interrupted_unless_it_is_the_workflows_own_file(durable, monkeypatch, is_workflows_file):
    lock = threading.Lock()
    library = {"lock": lock, "time": time, "send": send, "pauses": [0], "__name__": "library"}
    source = "def work(ctx):\n lock.acquire()\n time.sleep(pauses[0])\n lock.release()\n ctx.step(send)"
    exec(compile(source, f"{sysconfig.get_path('purelib')}/library.py", "exec"), library)
    work = library["work"]
    run = start(workflow(name="locks")(work if is_workflows_file else lambda ctx: work(ctx)), run_id="r").wait()
    monkeypatch.setattr(page_replay, "_UNWIND_SECONDS", 10)
    library["pauses"] = [1.6]
    assert "longer than" in page_replay.calls_at(run, [1], 1.5).problem
    assert lock.locked() == is_workflows_file


def test_the_replay_for_a_signals_schema_has_a_time_limit(durable, monkeypatch):
    deployed = []

    @workflow
    def asks(ctx):
        while deployed:
            pass
        ctx.wait_for_signal("go", schema=Account)

    start(asks)
    durable.drain()
    assert schemas.expected_on("go").is_typed
    monkeypatch.setattr(schemas, "_REPLAY_SECONDS", 0.05)
    deployed.append(True)
    assert not schemas.expected_on("go").is_typed
