"""ctx.parallel and ctx.race."""

import asyncio
import logging
from contextlib import suppress
from functools import partial

import pytest
from django.core.management import CommandError, call_command
from django.utils import translation

from django_durable import (
    ApprovalClosedError,
    BranchCancelled,
    StepError,
    bounds,
    cancel,
    current_context,
    current_step,
    decide,
    get_run,
    parse_duration,
    retry,
    signal,
    start,
    step,
    update,
    workflow,
)
from django_durable.engine import outcomes
from django_durable.engine.passes import Pass
from django_durable.engine.stacks import Stack
from django_durable.features.branches.cleanup import is_cleaning_up
from django_durable.models import Approval, BufferedSignal, Run, SignalWaiter, Webhook
from django_durable.signals import waiters
from tests.app.flows.worker import mark, mark_once
from tests.helpers.shorthand import job, marks


def waiting_for(ctx, token, **options):
    return partial(ctx.wait_for_signal, token, **options)


def test_results_come_in_the_shape_that_was_given(durable):
    def body(ctx):
        listed = ctx.parallel(partial(ctx.step, abs, -each) for each in range(3))
        named = ctx.parallel({"slow": lambda: ctx.sleep("1h") or 1, 2: lambda: 2})
        return listed, list(named.items()), ctx.parallel([]), ctx.parallel({})

    run = job(body)
    durable.advance("1h")
    assert run.wait().result == [[0, 1, 2], [["slow", 1], [2, 2]], [], {}]


def test_branches_share_a_list_whose_order_every_pass_sees(durable):
    passes = []

    def body(ctx):
        passes.append(order := [])
        ctx.parallel([lambda each=each: order.append(ctx.wait_for_signal(each)) for each in "abc"])
        ctx.sleep("1h")
        return order

    run = job(body)
    for token in "cab":
        durable.drain()
        assert not signal(token, token).delivered
    durable.advance("1h")
    assert run.wait().result == passes[-2] == ["c", "a", "b"]


def test_concurrency_bounds_the_branches_that_are_open(durable):
    run = job(lambda ctx: ctx.parallel([partial(ctx.sleep, "1h")] * 5, concurrency=2))
    durable.advance("119m")
    assert (run.checkpoints.count(), run.checkpoints.open().count()) == (4, 2)
    durable.advance("61m")
    assert run.wait().status == "completed"


def test_a_reminder_loop_runs_beside_a_wait_and_is_cancelled_by_it(durable):
    def body(ctx):
        def remind():
            try:
                while True:
                    ctx.sleep("1d")
                    ctx.step(mark, "reminded")
            except Exception:
                ctx.step(mark, "caught")
            finally:
                ctx.step(mark, "stopped")

        return ctx.race({"paid": waiting_for(ctx, "paid"), "gave up": remind})

    run = job(body)
    durable.advance("2d 1h")
    signal("paid", 5)
    assert (run.wait().result, marks()) == (["paid", 5], ["reminded", "reminded", "stopped"])
    assert run.checkpoints.get(status="cancelled").branch == ["gave up"]


@pytest.mark.parametrize("parked", [False, True])
def test_the_earliest_signal_wins_a_race_and_the_loser_consumes_nothing(durable, parked):
    run = job(lambda ctx: ctx.race({each: waiting_for(ctx, each) for each in "abc"}))
    if parked:
        durable.drain()
    for token in "bca":
        signal(token, token)
    assert run.wait().result == ["b", "b"]
    assert (list(BufferedSignal.objects.values_list("token", flat=True)), SignalWaiter.objects.count()) == (
        ["c", "a"],
        0,
    )


@pytest.mark.parametrize(("sent_after", "winner"), [("59m", "signal"), ("61m", "timer")])
def test_after_downtime_a_race_goes_to_what_happened_first(durable, time_machine, sent_after, winner):
    run = job(lambda ctx: ctx.race({"timer": partial(ctx.sleep, "1h"), "signal": waiting_for(ctx, "t")})[0])
    durable.drain()
    time_machine.move_to(get_run(run.id).created_at + parse_duration(sent_after), tick=False)
    signal("t")
    time_machine.shift(86400)
    assert run.wait().result == winner


def test_a_timer_that_falls_due_during_the_look_for_signals_beats_a_later_signal(durable, time_machine, monkeypatch):
    def send_late_and_look(run_id, look=waiters.first_signals):
        monkeypatch.setattr(waiters, "first_signals", look)
        time_machine.move_to(get_run(run_id).created_at + parse_duration("2h"), tick=False)
        signal("t")
        return look(run_id)

    run = job(lambda ctx: ctx.race({"timer": partial(ctx.sleep, "1h"), "signal": waiting_for(ctx, "t")})[0])
    monkeypatch.setattr(waiters, "first_signals", send_late_and_look)
    assert run.wait().result == "timer"


def test_a_cancel_that_comes_as_a_race_is_decided_does_not_give_it_to_the_timer(durable, time_machine, monkeypatch):
    def cancel_and_look(run_id, look=waiters.first_signals):
        cancel(run_id, compensate=True)
        return look(run_id)

    run = job(lambda ctx: ctx.race({"timer": partial(ctx.sleep, "1h"), "signal": waiting_for(ctx, "t")})[0])
    durable.drain()
    signal("t")
    time_machine.move_to(get_run(run.id).created_at + parse_duration("2h"), tick=False)
    monkeypatch.setattr(waiters, "first_signals", cancel_and_look)
    assert (run.wait().status, run.checkpoints.get(kind="sleep").status) == ("cancelled", "cancelled")


def test_the_first_error_cancels_the_rest_and_steps_that_have_not_begun_do_not_run(durable):
    def body(ctx):
        def wait():
            try:
                ctx.wait_for_signal("t")
            except BranchCancelled:
                ctx.step(mark, "cancelled")
                raise

        ctx.parallel([wait, partial(ctx.step, lambda: 1 / 0), partial(ctx.step, mark, "never")])

    assert "ZeroDivisionError" in job(body).wait().error
    assert marks() == ["cancelled"]


def test_a_finally_step_that_is_waiting_for_its_turn_is_not_cancelled(durable):
    def body(ctx):
        def locked():
            try:
                pass
            finally:
                ctx.step(mark, "unlocked")
            while ctx.step(mark, "went on") is None:
                pass

        return ctx.race({"locked": locked, "quick": waiting_for(ctx, "t")})[0]

    signal("t")
    assert (job(body).wait().result, marks()) == ("quick", ["unlocked"])


def test_a_loops_condition_is_not_taken_for_a_finally_block():
    def looks():
        seen = []
        try:
            while seen.append(is_cleaning_up()) or len(seen) < 2:
                with suppress(KeyError):
                    pass
            seen.append(is_cleaning_up())
        finally:
            seen.append((lambda: is_cleaning_up())())
        return seen

    answers = []
    Stack(lambda: answers.append(looks())).resume()
    assert answers == [[False, False, False, True]]


def test_a_later_attempt_that_a_crash_cut_short_is_seen_through(durable):
    attempts = []

    @step(retries=1)
    def book():
        attempts.append(current_step().attempt)
        if len(attempts) < 3:
            raise ConnectionError if len(attempts) == 1 else KeyboardInterrupt

    run = job(lambda ctx: ctx.race({"book": partial(ctx.step, book), "stop": waiting_for(ctx, "stop")})[0])
    with pytest.raises(KeyboardInterrupt):
        durable.advance("1m")
    signal("stop")
    BufferedSignal.objects.update(sent_at=0)
    assert (run.wait().result, attempts, run.checkpoints.get(name="book").status) == ("stop", [1, 2, 2], "completed")


@pytest.mark.parametrize("hand_backs", [1, 3])
@pytest.mark.parametrize("cause", ["crashes", "failed_passes"])
def test_an_interrupted_step_is_seen_through_if_the_run_is_handed_back_first(durable, monkeypatch, cause, hand_backs):
    calls = []

    def book():
        calls.append(1)
        if len(calls) == 1:
            raise KeyboardInterrupt

    run = job(lambda ctx: ctx.race({"stop": waiting_for(ctx, "stop"), "book": partial(ctx.step, book)})[0])
    with pytest.raises(KeyboardInterrupt):
        durable.drain()
    if cause == "failed_passes":
        Run.objects.update(status="pending", lease=None, failed_passes=1)
    signal("stop")
    stops = [outcomes.HANDED_BACK] * hand_backs
    before_step = Pass.before_step
    # As when the worker is told to stop, just after the signal has won.
    monkeypatch.setattr(Pass, "before_step", lambda self: self.stop(stops.pop()) if stops else before_step(self))
    assert (run.wait().result, len(calls), run.checkpoints.get(name="book").status) == ("stop", 2, "completed")
    assert (stops, Run.objects.get().failed_passes) == ([], 0)


def test_an_interrupted_step_is_seen_through_when_a_run_that_kept_crashing_is_retried(durable):
    calls = []

    def book():
        calls.append(1)
        if len(calls) <= bounds.CRASHES:
            raise KeyboardInterrupt

    run = job(lambda ctx: ctx.race({"stop": waiting_for(ctx, "stop"), "book": partial(ctx.step, book)})[0])
    for _ in range(bounds.CRASHES):
        with pytest.raises(KeyboardInterrupt):
            durable.drain()
    durable.drain()
    assert get_run(run.id).status == "blocked"
    signal("stop")
    retry(run.id)
    assert (run.wait().result, run.checkpoints.get(name="book").status) == ("stop", "completed")


def test_return_exceptions_lets_every_branch_end(durable):
    def body(ctx):
        failed, slept = ctx.parallel([partial(ctx.step, int, "x"), partial(ctx.sleep, "1s")], return_exceptions=True)
        return isinstance(failed, StepError), slept

    run = job(body)
    durable.advance("1s")
    assert run.wait().result == [True, None]


def test_a_cancel_reaches_nested_branches_and_the_children_of_their_maps(durable):
    def body(ctx):
        inner = [partial(ctx.map, "awaits", ["x", "y"], concurrency=1), partial(ctx.sleep, "1d")]
        return ctx.race({"inner": partial(ctx.parallel, inner), "stop": waiting_for(ctx, "stop")})[0]

    run = job(body)
    durable.drain()
    signal("stop")
    assert run.wait().result == "stop"
    assert list(run.children.values_list("status", flat=True)) == ["cancelled"] * 2


def test_every_kind_of_call_works_in_a_branch(durable, admin_user, client):
    @step(retries=1)
    def flaky():
        return 1 / (current_step().attempt - 1)

    def body(ctx):
        return ctx.parallel(
            {
                "retried": partial(ctx.step, flaky),
                "atomic": partial(ctx.step, mark_once, "once"),
                "timed": partial(ctx.step, step(timeout="1m")(abs), -1),
                "cluster": partial(ctx.step, step(cluster="reports")(abs), -2),
                "approval": lambda: ctx.request_approval("Go?").wait().approved,
                "hook": lambda: ctx.webhook().wait(),
                "update": partial(ctx.on_update, "u"),
                "any": partial(ctx.wait_for_any, {"a": "a", "b": "b"}),
                "child": lambda: ctx.start_child("quick", "child").wait(),
                "map": partial(ctx.map, "quick", ["m1", "m2"], concurrency=1),
                "event": lambda: ctx.set_event("k", ctx.patched("p")),
            }
        )

    run = job(body)
    durable.advance("2s")
    call_command("durable", "check")
    decide(Approval.objects.get().pk, admin_user, approved=True)
    client.post(Webhook.objects.get().url, '"called"', content_type="application/json")
    update(run.id, "u", 3), signal("b", 4)
    assert list(run.wait().result.values()) == [1, None, 1, 2, True, "called", 3, ["b", 4], "child", ["m1", "m2"], None]
    assert sorted(marks()) == ["child", "m1", "m2", "once"]


def test_closing_an_approval_ends_another_branchs_wait_for_it(durable):
    def body(ctx):
        approval = ctx.request_approval("Go?")
        waited, _ = ctx.parallel([approval.wait, lambda: ctx.sleep("1h") or approval.close()], return_exceptions=True)
        return isinstance(waited, ApprovalClosedError)

    run = job(body)
    durable.advance("1h")
    assert run.wait().result is True


@pytest.mark.parametrize("ending", ["cancel", "failure"])
def test_undo_steps_of_all_branches_run_newest_first(durable, ending):
    def body(ctx):
        def book(part, after):
            ctx.sleep(after)
            ctx.compensate(mark, part)
            ctx.wait_for_signal(part, timeout="1d")

        ctx.parallel([partial(book, "hotel", "2h"), partial(book, "flight", "1h"), partial(book, "car", "9d")])

    run = job(body)
    durable.advance("3h")
    cancel(run.id, compensate=True) if ending == "cancel" else durable.advance("1d")
    assert (run.wait().status, marks()) == ({"cancel": "cancelled", "failure": "failed"}[ending], ["hotel", "flight"])
    assert not (run.checkpoints.open().exists() or SignalWaiter.objects.exists())


def test_retry_reopens_the_failed_step_and_the_calls_that_it_cancelled(durable):
    keys = []

    def send():
        keys.append(current_step().idempotency_key)
        return 1 / (len(keys) - 1)

    def body(ctx):
        first = partial(ctx.step, mark, "first")
        return ctx.parallel([first, partial(ctx.sleep, "1h"), waiting_for(ctx, "t"), partial(ctx.step, send), first])

    run = job(body)
    durable.advance("30m")
    assert (run.wait().status, retry(run.id)) == ("failed", True)
    signal("t", "heard")
    durable.advance("30m")
    assert (run.wait().result, marks(), len(set(keys))) == ([None, None, "heard", 1, None], ["first"] * 2, 1)


def test_continue_as_new_in_a_branch_closes_the_others(durable):
    def body(ctx, again):
        if again:
            ctx.parallel([waiting_for(ctx, "t"), lambda: ctx.sleep("1h") or ctx.continue_as_new(False)])

    run = job(body, True)
    durable.advance("1h")
    assert (run.wait().status, SignalWaiter.objects.count()) == ("completed", 0)


def test_changed_code_blocks_the_run_names_the_branch_and_runs_no_step(durable, redeploy):
    def define(branches):
        return workflow(name="job")(lambda ctx: ctx.race(branches(ctx)))

    original = define(lambda ctx: {"v1.paid": waiting_for(ctx, "t"), "late": partial(ctx.sleep, "1h")})
    run = start(original)
    durable.drain()
    for changed in (
        lambda ctx: {
            "new": partial(ctx.step, mark, "x"),
            "v1.paid": partial(ctx.sleep, 5),
            "late": partial(ctx.sleep, "1h"),
        },
        lambda ctx: {"new": partial(ctx.step, mark, "x"), "late": partial(ctx.sleep, "1h")},
    ):
        redeploy(original), define(changed)
        with pytest.raises(CommandError):
            call_command("durable", "check")
        Run.objects.update(due_at=0)
        assert (run.wait().status, 'in branch "v1.paid": it recorded signal "t"' in run.error) == ("blocked", True)
    redeploy(original), define(lambda ctx: {"late": partial(ctx.sleep, "1h"), "v1.paid": waiting_for(ctx, "t")})
    durable.advance("1h")
    assert (run.wait().result, marks()) == (["late", None], [])


def test_a_patch_is_false_for_a_branch_that_had_passed_it_and_logs_are_written_once(durable, redeploy, caplog):
    def define(patches):
        def body(ctx):
            def branch(token):
                ctx.logger.warning("%s", ctx.wait_for_signal(token))
                return patches and ctx.patched(token)

            return ctx.parallel([partial(branch, each) for each in "abc"])

        return workflow(name="job")(body)

    run = start(first := define(False))
    signal("a", "one")
    durable.drain()
    redeploy(first), define(True)
    for token, line in (("b", "two"), ("c", "three")):
        signal(token, line)
        durable.drain()
    assert run.wait().result == [False, True, True]
    assert [each.message for each in caplog.records if each.levelno == logging.WARNING] == ["one", "two", "three"]


def test_a_key_follows_its_branchs_name_and_not_its_place(durable):
    def key():
        return current_step().idempotency_key

    def body(ctx, names):
        if len(names) > 2:
            ctx.race({"ahead": partial(ctx.step, key)})
        return ctx.parallel({name: partial(ctx.parallel, [partial(ctx.step, key)] * 2) for name in names})

    runs = [job(body, ["a", "b"]), start("job", ["c", "b", "a"])]
    Run.objects.update(generation="same")
    first, second = (run.wait().result for run in runs)
    assert (first["a"], first["b"], len({*first["a"], *first["b"]})) == (second["a"], second["b"], 4)


def test_each_branch_has_its_own_context_and_the_same_ctx(durable):
    def body(ctx):
        def speak(language):
            with translation.override(language):
                ctx.sleep("1s")
                return ctx.step(translation.get_language), current_context() is ctx, ctx.step(lambda: current_context())

        return ctx.parallel([partial(speak, "de"), partial(speak, "fr")])

    run = job(body)
    durable.advance("1s")
    assert (run.wait().result, current_context()) == ([["de", True, None], ["fr", True, None]], None)


def test_a_thousand_branches_with_finally_steps_suspend(durable):
    def body(ctx):
        def nap():
            try:
                ctx.sleep("1h")
            finally:
                ctx.step(mark, "woke")

        ctx.parallel([nap] * 1000)

    run = job(body)
    assert (durable.drain(), get_run(run.id).status, run.checkpoints.count(), marks()) == (1, "suspended", 1000, [])


async def asynchronous(): ...


async def calls(ctx):
    ctx.uuid()


def swallows(ctx):
    while True:
        with suppress(BaseException):
            ctx.sleep("1h")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda ctx: ctx.parallel([waiting_for(ctx, "t")] * 2), "Two branches wait on 't' at once"),
        (lambda ctx: ctx.parallel([int] * 1001), "at most 1,000 branches or tasks open"),
        (lambda ctx: ctx.parallel([partial(ctx.parallel, [partial(ctx.sleep, 1)] * 500)] * 2), "use ctx.map()"),
        (lambda ctx: ctx.parallel(iter(lambda: int, None), concurrency=1), "at most 50,000 branches"),
        (lambda ctx: ctx.parallel([ctx.step(abs, 1)]), "Write `lambda: ctx.step(fn, x)`"),
        (lambda ctx: ctx.parallel({int, str}), "takes a list or a dict"),
        (lambda ctx: ctx.parallel([int], concurrency=0), "is not a count"),
        (lambda ctx: ctx.parallel({1: int, "1": int}), "equal as text"),
        (lambda ctx: ctx.parallel({object(): int}), "would differ on the next pass"),
        (lambda ctx: ctx.parallel([asynchronous]), "make the workflow async too"),
        (lambda ctx: ctx.parallel([lambda: asyncio.run(calls(ctx))]), "inside asyncio.run()"),
        (lambda ctx: ctx.race([int]), "takes a dict"),
        (lambda ctx: ctx.race({}), "takes a dict of one or more"),
        (lambda ctx: ctx.parallel([partial(ctx.step, ctx.uuid)]), "made inside a step"),
        (lambda ctx: ctx.parallel([partial(swallows, ctx)]), "catches WorkflowSuspended in a loop"),
    ],
)
def test_misuse_is_told_what_to_do(durable, body, words):
    assert words in job(body).wait().error
    assert not SignalWaiter.objects.exists()
