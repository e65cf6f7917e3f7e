"""A checkpoint belongs to one call, and a step leaves the workflow's objects as they are."""

import asyncio
import itertools
import threading
from collections import defaultdict
from dataclasses import dataclass, field, make_dataclass
from datetime import datetime
from decimal import Decimal
from functools import partial
from io import StringIO
from pathlib import Path

import pytest
from django.core.management import CommandError, call_command
from django.utils import timezone
from hypothesis import given
from hypothesis import strategies as st

from django_durable import ConfigError, StepError, get_run, retry, rewind, signal, start, step, tick, workflow
from django_durable.engine.checks import shared_objects
from django_durable.engine.checks.outlines import outline
from django_durable.models import Checkpoint, Run
from tests.app.flows.worker import mark
from tests.app.models import Mark
from tests.helpers.processes import PATIENCE, eventually
from tests.helpers.shorthand import job, marks


@dataclass
class Mail:
    to: str
    made_at: datetime = field(default_factory=timezone.now)


def send(mail):
    mark(mail.to)


def by_argument(ctx, to):
    ctx.step(mark, to)


def by_keyword(ctx, to):
    ctx.step(mark, key=to)


def by_partial(ctx, to):
    ctx.step(partial(mark, to))


def by_dataclass(ctx, to):
    ctx.step(send, Mail(to))


def by_child(ctx, to):
    ctx.start_child("quick", to).wait()


def by_map(ctx, to):
    ctx.map("quick", [to])


def in_a_branch(ctx, to):
    ctx.parallel([partial(ctx.step, mark, to)])


@pytest.mark.parametrize("mail", [by_argument, by_keyword, by_partial, by_dataclass, by_child, by_map, in_a_branch])
def test_a_loop_whose_order_changes_is_blocked_and_goes_on_once_it_is_back(durable, mail):
    addresses = ["a", "b"]

    def mails(ctx):
        for each in addresses:
            mail(ctx, each)
            ctx.sleep("1h")

    run = job(mails)
    durable.drain()
    addresses.reverse()
    with pytest.raises(CommandError):
        call_command("durable", "check", stdout=StringIO())
    durable.advance("1h")
    assert (run.wait().status, marks()) == ("blocked", ["a"])
    assert "not deterministic" in run.error and "position 1" in run.error
    addresses.reverse()
    durable.advance("2h")
    assert (run.wait().status, marks()) == ("completed", ["a", "b"])


@pytest.mark.parametrize("way", ["variable", "default", "dict", "large dict"])
def test_what_a_lambda_carries_counts_as_its_arguments(durable, way):
    addresses = ["a", "b"]

    def mails(ctx):
        message = {"rows": list(range(5000))}
        for each in addresses:
            message["to"] = each
            if way == "variable":
                ctx.step(lambda: mark(each))  # noqa: B023
            elif way == "default":
                ctx.step(lambda to=each: mark(to))
            elif way == "dict":
                ctx.step(lambda: mark(message["to"]))
            else:
                ctx.step(lambda message: mark(message["to"]), message)
            ctx.sleep("1h")

    run = job(mails)
    durable.drain()
    addresses.reverse()
    durable.advance("1h")
    assert (run.wait().status, marks()) == ("blocked", ["a"])


def test_a_loop_over_a_set_is_blocked_after_a_real_restart(spawn):
    run = start("mails_a_set", [f"{number}@example.com" for number in range(20)])
    assert spawn("durable_worker", "--once", env={"PYTHONHASHSEED": "1"}).wait() == 0
    signal("halfway")
    assert spawn("durable_worker", "--once", env={"PYTHONHASHSEED": "2"}).wait() == 0
    assert (get_run(run.id).status, len(marks()), len(set(marks()))) == ("blocked", 10, 10)


def test_a_set_as_an_argument_is_the_same_after_a_real_restart(spawn):
    run = start("counts_a_set", [f"{number}@example.com" for number in range(20)])
    assert spawn("durable_worker", "--once", env={"PYTHONHASHSEED": "1"}).wait() == 0
    signal("halfway")
    assert spawn("durable_worker", "--once", env={"PYTHONHASHSEED": "2"}).wait() == 0
    assert get_run(run.id).result == 20


def first_a_then_b(ctx):
    ctx.step(mark, "a"), ctx.step(mark, "b"), ctx.wait_for_signal("go")


def first_b_then_a(ctx):
    ctx.step(mark, "b"), ctx.step(mark, "a"), ctx.wait_for_signal("go")


def reworded(ctx):
    ctx.step(mark, "A"), ctx.step(mark, "b"), ctx.wait_for_signal("go")


def shifted(ctx):
    ctx.step(mark, "new"), ctx.step(mark, "newer"), ctx.wait_for_signal("go"), ctx.step(mark, "a")


@pytest.fixture
def deployed(durable, redeploy):
    """Start a run that waits after two steps, deploy other code, and wake it."""

    def run(changed):
        started = start(old := workflow(name="job")(first_a_then_b))
        durable.drain()
        redeploy(old)
        workflow(name="job")(changed)
        signal("go")
        return started.wait()

    return run


@pytest.mark.parametrize("changed", [first_b_then_a, shifted])
def test_calls_that_a_deploy_swaps_or_shifts_block_the_run(deployed, changed):
    run = deployed(changed)
    assert (run.status, marks()) == ("blocked", ["a", "b"]) and "swapped or shifted" in run.error


def test_a_deploy_may_change_an_argument(deployed):
    assert (deployed(reworded).status, marks()) == ("completed", ["a", "b"])


def test_only_a_forced_retry_accepts_the_arguments_and_no_step_runs_again(deployed):
    run = deployed(first_b_then_a)
    assert retry(run.id) and run.wait().status == "blocked"
    assert retry(run.id, force=True) and (run.wait().status, marks()) == ("completed", ["a", "b"])


def test_the_admin_can_force_it(deployed, admin_client):
    run = deployed(first_b_then_a)
    page = f"/admin/django_durable/run/{run.id}/do/retry/"
    asked = admin_client.post(page)
    assert "Accept the arguments" in asked.text
    agreed = dict(asked.context["hidden"])
    admin_client.post(page, {"confirmed": agreed["confirmed"]})
    assert run.wait().status == "blocked"
    admin_client.post(page, {"confirmed": agreed["confirmed"], "accept_arguments": "on"})
    assert run.wait().status == "completed"


def test_digests_differ_between_runs_and_outlast_a_rewind(durable):
    runs = [start(workflow(first_a_then_b)), start("first_a_then_b")]
    durable.drain()
    assert (
        len({each.split()[0] for each in Checkpoint.objects.filter(kind="step").values_list("stamp", flat=True)}) == 4
    )
    rewind(runs[0].id, 2)
    durable.drain()
    assert get_run(runs[0].id).status == "suspended"


def test_other_objects_count_by_their_type(durable):
    def body(ctx):
        ctx.step(lambda client, options: None, threading.Lock(), {"client": object(), "callback": lambda: None})
        ctx.sleep("1h")

    run = job(body)
    durable.advance("1h")
    assert run.wait().status == "completed"


DATA = st.recursive(
    st.none() | st.integers() | st.text(max_size=3) | st.decimals(allow_nan=False) | st.dates() | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.integers() | st.text(max_size=2), inner, max_size=3),
    max_leaves=6,
)


def reordered(value):
    if isinstance(value, dict):
        return {key: reordered(each) for key, each in reversed(value.items())}
    return list(map(reordered, value)) if isinstance(value, list) else value


@given(DATA, st.integers())
def test_an_outline_follows_the_data_and_not_a_dicts_order(value, number):
    assert outline(value) == outline(reordered(value))
    assert outline([value, Decimal(number)]) != outline([value, Decimal(number + 1)])


def test_an_argument_may_be_circular_or_huge(durable):
    def body(ctx):
        circle = {"number": 10**5000}
        circle["self"] = circle
        return ctx.step(len, circle) + ctx.step(int.bit_length, 10**5000)

    assert job(body).wait().result == 2 + 16610


def test_a_run_of_an_earlier_format_is_not_checked(durable):
    counter = itertools.count()
    run = job(lambda ctx: [ctx.step(abs, next(counter)), ctx.step({}.update, a=1), ctx.sleep("1h")])
    Run.objects.update(format=2)
    durable.advance("1h")
    assert run.wait().status == "completed"


def test_the_kit_replays_a_run_that_has_ended(durable):
    counter = itertools.count()
    start(workflow(name="result")(lambda ctx: next(counter)))
    with pytest.raises(ConfigError, match="returned 0, but a replay of it returned 1"):
        durable.drain()
    start(workflow(name="argument")(lambda ctx: ctx.step(abs, next(counter))))
    with pytest.raises(ConfigError, match=r"a replay of it is blocked\. The workflow is not deterministic"):
        durable.drain()


def add_vat(order):
    mark("ran")
    order["total"] *= 2
    return "added"


def changes_a_dict(ctx):
    order = {"total": 10}
    ctx.step(add_vat, order)


def changes_it_atomically(ctx):
    ctx.step(step(atomic=True)(add_vat), {"total": 10})


def changes_it_and_fails(ctx):
    order = {"total": 10}
    try:
        ctx.step(lambda order: [add_vat(order), 1 / 0], order)
    except StepError:
        ctx.step(mark, "went on")


def appends(ctx):
    ids = []
    ctx.step(mark, "ran"), ctx.step(ids.append, 7)


def through_a_closure(ctx):
    order = {"lines": [{"total": 10}]}
    ctx.step(lambda: add_vat(order["lines"][0]))


def rebinds(ctx):
    total = 0

    def count():
        nonlocal total
        mark("ran")
        total += 1

    ctx.step(count)


def changes_a_long_list(ctx):
    rows = [{"total": 10} for _ in range(200)]
    ctx.step(lambda rows: add_vat(rows[150]), rows)


def draws(ctx):
    ctx.step(lambda numbers: [mark("ran"), numbers.random()], ctx.random())


QUICK_STEP_RAN = threading.Event()


def quick_step():
    mark("ran")
    QUICK_STEP_RAN.set()


async def beside_a_quick_step(ctx):
    async def slow(order):
        await asyncio.to_thread(QUICK_STEP_RAN.wait, 45)
        await asyncio.sleep(0.1)
        await asyncio.to_thread(lambda: order.update(total=20))

    await asyncio.gather(ctx.step(slow, {"total": 10}), ctx.step(quick_step))


CHANGING = [changes_a_dict, changes_it_atomically, changes_it_and_fails, appends, through_a_closure, rebinds, draws]
CHANGING += [changes_a_long_list]


@pytest.mark.django_db(transaction=True)
def test_a_worker_stops_a_step_that_changes_the_workflows_objects_with_its_outcome_recorded():
    runs = [start(workflow(body)) for body in (*CHANGING, beside_a_quick_step)]
    call_command("durable_worker", "--once", verbosity=0)
    for run in map(get_run, (run.id for run in runs)):
        assert (run.status, run.due_at) == ("blocked", None), run.error
        assert "in place" in run.error and not run.checkpoints.open().exists() and run.checkpoints.exists()
    assert marks() == ["ran"] * len(runs)


def test_it_stays_blocked_until_the_code_changes_or_a_retry_is_forced(db, redeploy):
    broken = workflow(name="job")(changes_a_dict)
    forced, corrected = start(broken), start(broken)
    tick()
    assert retry(forced.id) and tick() and get_run(forced.id).status == "blocked"
    assert retry(forced.id, force=True) and tick() and get_run(forced.id).status == "completed"
    redeploy(broken)
    workflow(name="job")(lambda ctx: ctx.step(add_vat, {"total": 10}))
    assert retry(corrected.id) and tick() and get_run(corrected.id).result == "added"
    assert marks() == ["ran", "ran"]


LOG = []


class Holder:
    calls = []


@dataclass
class Deps:
    cache: dict


def test_a_step_may_change_what_outlives_the_pass(durable):
    spy, cache = [], {}

    def body(ctx):
        ctx.step(LOG.append, 1), ctx.step(Holder.calls.append, 1), ctx.step(lambda: spy.append(1))
        ctx.step(lambda deps: len(deps.cache), Deps(cache))
        ctx.step(lambda deps: deps.cache.update(a=1), Deps(cache))
        ctx.sleep("1h")

    run = job(body)
    durable.advance("1h")
    assert (run.wait().status, spy, cache) == ("completed", [1], {"a": 1})


def test_a_call_that_is_given_such_an_object_is_still_known_by_its_other_arguments(durable):
    sent, addresses = [], ["a", "b"]
    run = job(lambda ctx: [[ctx.step(list.append, sent, each), ctx.sleep("1h")] for each in addresses])
    durable.drain()
    addresses.reverse()
    durable.advance("1h")
    assert (run.wait().status, sent) == ("blocked", ["a"])


@pytest.mark.django_db(transaction=True)
def test_another_branch_may_change_what_a_running_step_was_given():
    has_begun = threading.Event()

    def slow(results):
        has_begun.set()
        eventually(lambda: results)

    def body(ctx):
        results = []
        ctx.parallel([partial(ctx.step, slow, results), lambda: results.append(ctx.step(has_begun.wait, PATIENCE))])
        return results

    run = job(body)
    call_command("durable_worker", "--once", verbosity=0)
    assert get_run(run.id).result == [True]


@dataclass
class Client:
    api_key: str

    def send(self, to):
        mark(to)


CLIENT = Client("old")
RATES = {}


def test_what_differs_between_deploys_and_processes_is_no_other_call(durable, settings, monkeypatch):
    shapes = [make_dataclass("Line", ["id"])]

    def rate(cache, currency):
        return cache.setdefault(currency, 2)

    def body(ctx):
        ctx.step(CLIENT.send, ctx.request_approval("Go?").url)
        ctx.step(rate, RATES, "EUR"), ctx.step(rate, RATES, "EUR")
        ctx.step(bool, shapes[-1](1))
        ctx.step(lambda groups: groups["missing"], defaultdict(list))
        ctx.sleep("1h"), ctx.sleep("1h")

    run = job(body)
    durable.drain()
    monkeypatch.setattr(CLIENT, "api_key", "new")
    monkeypatch.setattr(shared_objects, "_changed_by_steps", {})
    RATES.clear()
    shapes.append(make_dataclass("Line", ["id", ("note", str, field(default=""))]))
    durable.advance("1h")
    assert get_run(run.id).status == "suspended"
    settings.DURABLE = {**settings.DURABLE, "BASE_URL": "https://new.example.com"}
    durable.advance("1h")
    assert run.wait().status == "completed"


def test_an_earlier_runs_children_have_its_rules(durable):
    child = workflow(name="child")(lambda ctx, file: [file + "!", Mark.objects.count()])
    run = job(lambda ctx: [ctx.start_child(child, Path("a")).wait(), *ctx.map(child, [Decimal(1)])])
    Run.objects.update(format=2)
    assert run.wait().result == [["a!", 0], ["1!", 0]]
