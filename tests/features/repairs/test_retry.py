"""retry() through children and maps, and past the steps that followed a failure."""

import asyncio
from contextlib import suppress
from functools import partial

import pytest
from asgiref.sync import async_to_sync
from django.core.management import call_command
from django.db.models import Q

from django_durable import (
    ChildError,
    StepError,
    aretry,
    cancel,
    current_step,
    get_run,
    parse_duration,
    retry,
    signal,
    tick,
    workflow,
)
from django_durable.features.repairs import plans
from django_durable.features.repairs.retries import parent_warning
from django_durable.features.repairs.types import RepairPlan, Retry
from django_durable.features.retention import pruning
from django_durable.models import Checkpoint, Run, SetAside
from tests.app.flows.worker import mark
from tests.app.models import Mark
from tests.helpers.processes import eventually
from tests.helpers.releases import upgrade_rows
from tests.helpers.shorthand import job, marks


class Post:
    """A step that fails for what is `down`, and notes its keys."""

    def __init__(self):
        self.down, self.keys = {"b"}, {}

    def send(self, what):
        self.keys.setdefault(what, []).append(current_step().idempotency_key)
        if what in self.down:
            raise ConnectionError("the post is down")
        return what

    def tries(self, what):
        """How many attempts there were, and under how many keys."""
        return len(self.keys[what]), len(set(self.keys[what]))


@pytest.fixture
def post():
    post = Post()

    @workflow
    def letter(ctx, what):
        ctx.step(mark, f"wrote {what}")
        ctx.sleep("1h" if what == "b" else "2h")
        return ctx.step(post.send, what)

    return post


def plan_retry(run):
    return plans.plan(run, Retry(force=True))


def as_format_1_left_them():
    """It blames no checkpoint for a child's failure, and stores no map's width."""
    Run.objects.filter(error__startswith="ChildError").update(failed_position=None)
    for each in Checkpoint.objects.filter(kind="map"):
        detail = {key: value for key, value in each.detail.items() if key not in ("width", "collects")}
        Checkpoint.objects.filter(pk=each.pk).update(detail={**detail, "done": detail["done"] - 1})
    upgrade_rows()


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("how", ["wait", "any", "map", "grandchild"])
def test_the_child_that_failed_a_run_resumes_with_its_key(durable, post, how, by_hand, released):
    workflow(name="middle")(lambda ctx: ctx.map("letter", ["b"])[0])
    bodies = {
        "wait": lambda ctx: ctx.start_child("letter", "b").wait(),
        "any": lambda ctx: ctx.wait_for_any({"child": ctx.start_child("letter", "b"), "other": "t"})[1],
        "map": lambda ctx: ctx.map("letter", ["b"])[0],
        "grandchild": lambda ctx: ctx.start_child("middle").wait(),
    }
    run = job(bodies[how])
    durable.advance("1h")
    assert run.wait().status == "failed"
    post.down.clear()
    if released:
        as_format_1_left_them()
    if by_hand:
        child = Run.objects.get(workflow="letter")
        assert "Repair the parent" in parent_warning(child) and retry(child.id) and child.wait().result == "b"
    assert plan_retry(run) == RepairPlan(set_aside=[]) and retry(run.id)
    assert (run.wait().result, marks(), post.tries("b")) == ("b", ["wrote b"], (2, 1))


@pytest.mark.parametrize("released", [False, True])
def test_a_map_resumes_the_children_that_were_cancelled_no_more_at_once_than_before(durable, post, released):
    run = job(lambda ctx: ctx.map("letter", ["a", "b", "c", "d", "e"], concurrency=2))
    durable.advance("90m")
    post.down.clear()
    if released:
        as_format_1_left_them()
    assert retry(run.id)
    durable.drain()
    assert (marks(), get_run(run.id).progress) == (["wrote a", "wrote b", "wrote c"], (1, 5))
    durable.advance("30m")
    assert post.tries("a") == (1, 1), "its sleep has kept its time"
    durable.advance("1d")
    assert (run.wait().result, len(marks())) == (["a", "b", "c", "d", "e"], 5)


@pytest.mark.parametrize("collects", [False, True])
def test_a_map_that_another_branchs_failure_cancelled_goes_on(durable, post, collects):
    def body(ctx):
        fan = partial(ctx.map, "nested", ["x", "y"], concurrency=1, return_exceptions=collects)
        return ctx.parallel([fan, lambda: ctx.sleep("1m") or ctx.step(post.send, "b")])

    workflow(name="nested")(lambda ctx, what: ctx.start_child("letter", what).wait())
    run = job(body)
    durable.advance("1m")
    assert sorted(Run.objects.values_list("status", flat=True)) == ["cancelled"] * 3 + ["failed"]
    post.down.clear()
    assert retry(run.id)
    durable.advance("1d")
    assert (run.wait().result, marks()) == ([["x", "y"], "b"], ["wrote x", "wrote y"])


def test_a_child_that_is_retried_while_its_map_goes_on_is_counted_once(durable, post):
    run = job(lambda ctx: ctx.map("letter", ["a", "b"], return_exceptions=True))
    durable.advance("1h")
    post.down.clear()
    child = run.children.get(status="failed")
    assert parent_warning(child) == "" and retry(child.id)
    durable.advance("1h")
    assert run.wait().result == ["a", "b"]


@pytest.mark.parametrize(("fate", "reason"), [("undone", "was compensated"), ("deleted", "was deleted")])
def test_nothing_is_retried_if_one_child_cannot_be(durable, post, fate, reason):
    @workflow
    def careful(ctx, what):
        if fate == "undone":
            ctx.compensate(mark, "undone")
        return ctx.step(post.send, what)

    run = job(lambda ctx: ctx.map(careful, ["b", "c"], concurrency=1)).wait()
    if fate == "deleted":
        run.children.filter(status="cancelled").delete()
    before = list(Run.objects.values()), list(Checkpoint.objects.values())
    assert reason in plan_retry(run).refusal and not retry(run.id) and not retry(run.id, force=True)
    assert (list(Run.objects.values()), list(Checkpoint.objects.values())) == before


def test_prune_keeps_the_children_that_a_retry_would_need(durable, post):
    run = job(lambda ctx: ctx.map("naps", ["1h", "9d"]))
    durable.advance("8d")
    cancel(run.children.get(status="suspended").id)
    assert run.wait().status == "failed"
    assert pruning.prune(parse_duration("1d"), signals=False, dry_run=False)["runs"] == 0 and retry(run.id)


@pytest.mark.parametrize("format", [1, 2])
@pytest.mark.parametrize("where", ["here", "in a child", "after a child"])
def test_force_sets_aside_the_steps_that_followed_and_keeps_the_failed_steps_key(durable, post, where, format):
    @workflow
    def guarded(ctx):
        ctx.step(post.send, "lock")
        try:
            return ctx.start_child("letter", "b").wait() if where == "after a child" else ctx.step(post.send, "b")
        finally:
            ctx.step(post.send, "unlock")

    run = job((lambda ctx: ctx.start_child(guarded).wait()) if where == "in a child" else lambda ctx: guarded(ctx))
    Run.objects.update(format=format)
    durable.advance("1h")
    post.down.clear()
    assert retry(run.id) and run.wait().status == "failed" and post.tries("b") == (1, 1)
    plan = plan_retry(run)
    assert (plan.needs_force, [each.name for each in plan.set_aside]) == (True, ["send"])
    assert async_to_sync(aretry)(run.id, force=True) and run.wait().result == "b"
    assert [post.tries(each) for each in ("lock", "b", "unlock")] == [(1, 1), (2, 1), (2, 2)]
    assert list(SetAside.objects.values_list("result", "action")) == [("unlock", "retry")]


def test_force_reopens_the_failure_that_ended_the_run_and_no_earlier_one(durable, post):
    def body(ctx):
        for last in (False, True):
            try:
                return ctx.step(post.send, "b")
            except StepError:
                ctx.step(mark, f"refund {last}")
                if last:
                    raise RuntimeError("no luck")  # noqa: B904

    run = job(body).wait()
    post.down.clear()
    assert [each.position for each in plan_retry(run).set_aside] == [4] and retry(run.id, force=True)
    assert (run.wait().result, post.keys["b"][1]) == ("b", post.keys["b"][2])


def test_force_reopens_a_wait_that_timed_out(durable):
    def body(ctx):
        try:
            return ctx.wait_for_signal("t", timeout="1h")
        finally:
            ctx.step(mark, "unlock")

    run = job(body)
    durable.advance("1h")
    assert retry(run.id, force=True)
    signal("t", "late")
    assert run.wait().result == "late"


WAITS = {
    "update": lambda ctx: ctx.on_update("u", timeout="1h"),
    "any": lambda ctx: ctx.wait_for_any({"a": "t", "b": ctx.subscribe("news")}, timeout="1h"),
    "broadcast": lambda ctx: ctx.subscribe("news").wait(timeout="1h"),
    "callback": lambda ctx: ctx.webhook().wait(timeout="1h"),
    "decision": lambda ctx: ctx.request_approval("Go?", quorum=2).wait(timeout="1h"),
    "join": lambda ctx: ctx.start_child("naps", "9d").wait(timeout="1h"),
    "until": lambda ctx: ctx.wait_until(
        Mark, ctx.step(lambda: Mark.objects.create().pk), Q(key="x"), timeout="1h", recheck="1h"
    ),
    "until, of a missing row": lambda ctx: ctx.wait_until(Mark, 0, Q(key="x"), recheck="1h"),
}


@pytest.mark.parametrize("kind", WAITS)
def test_force_reopens_every_kind_of_wait(durable, kind):
    def body(ctx):
        try:
            WAITS[kind](ctx)
        finally:
            ctx.step(mark, "unlock")

    run = job(body)
    durable.advance("1h")
    Mark.objects.create(pk=0)
    assert plan_retry(get_run(run.id)).needs_force and retry(run.id, force=True)
    durable.drain()
    assert (get_run(run.id).status, run.checkpoints.last().kind) == ("suspended", kind.partition(",")[0])


def test_force_keeps_a_step_that_was_in_flight_beside_the_failure(transactional_db, post):
    def slow():
        eventually(Checkpoint.objects.filter(status="failed").exists)
        mark("slow")

    async def body(ctx):
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(ctx.step(slow))
                sent = group.create_task(ctx.step(post.send, "b"))
        finally:
            await asyncio.gather(ctx.step(mark, "unlock"), ctx.step(mark, "unlock"))
        return sent.result()

    run = job(body)
    call_command("durable_worker", "--once", verbosity=0)
    post.down.clear()
    assert [each.name for each in plan_retry(get_run(run.id)).set_aside] == ["mark"] * 2 and retry(run.id, force=True)
    tick()
    assert (get_run(run.id).result, sorted(marks()), post.tries("b")) == ("b", ["slow", *["unlock"] * 4], (2, 1))


def test_a_failure_that_was_dealt_with_is_not_reopened_when_the_code_itself_raises(durable, post):
    def body(ctx):
        with suppress(ChildError):
            ctx.start_child("naps", "no duration").wait()
        ctx.step(mark, "went on")
        raise KeyError

    run = job(body).wait()
    assert "own code" in plan_retry(run).doubt and retry(run.id, force=True)
    assert (run.wait().status, marks(), run.children.get().status) == ("failed", ["went on"], "failed")
