"""Generated runs of every kind, rewound to every position. Each must end as a fresh run with the same answers does."""

import asyncio
import random
import threading
from functools import partial
from itertools import count

import pytest
from django.core.management import call_command
from django.db import transaction
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from django_durable import (
    Limit,
    StepError,
    cancel,
    current_step,
    decide,
    get_run,
    rewind,
    signal,
    start,
    step,
    update,
    workflow,
)
from django_durable.definition import registry
from django_durable.features.limits.models import LimitTicket
from django_durable.features.monitoring import code_check
from django_durable.features.webhooks import store as webhook_store
from django_durable.models import Approval, BufferedSignal, Run, SetAside, SignalWaiter, Webhook
from django_durable.signals.models import UNREAD_PREFIX
from tests.helpers.processes import PATIENCE, eventually, in_thread

STEPS = ["step", "atomic", "fail", "flaky", "limited"]
LEAVES = [*STEPS, "sleep", "signals", "update", "any", "map", "patch", "event", "withdrawn"]
GROUPS = ["parallel", "narrow", "race", "in turn", "finally", "handles"]
ASYNC_GROUPS = ["gather", "task group", "timeout"]
EVERYTHING = (
    "handles",
    [
        ("parallel", ["signals", "map", "flaky", "limited", "limited"]),
        ("race", ["patch", "any"]),
        "withdrawn",
        "update",
    ],
)


def programs(is_async):
    groups = st.sampled_from(GROUPS + ASYNC_GROUPS * is_async)

    def group_of(inner):
        return st.tuples(groups, st.lists(inner, min_size=2, max_size=3))

    return group_of(st.recursive(st.sampled_from(LEAVES), group_of, max_leaves=3))


def leaves_of(node, at="r"):
    if isinstance(node, str):
        yield node, at
    else:
        for index, each in enumerate(node[1]):
            yield from leaves_of(each, f"{at}.{index}")


def finish(coroutine):
    """A plain workflow runs the same coroutines, which there never have to wait."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value


class World:
    def __init__(self, program, is_async, user):
        self.program, self.is_async, self.user = program, is_async, user
        self.executions, self.in_step = [], lambda: None
        BufferedSignal.objects.all().delete(), Run.objects.all().delete()
        registry.workflows.pop(("generated", 1), None)

        async def awaiting(ctx):
            return await self.run(ctx, program, "r")

        self.limit = Limit("steps", concurrency=1, rate="1/4ms")
        workflow(name="generated", limit=Limit("runs", concurrency=1))(
            awaiting if is_async else lambda ctx: finish(awaiting(ctx))
        )

    def begin(self):
        """Signals and updates are sent once, and never again after a rewind."""
        self.run_id = start("generated").id
        for kind, at in leaves_of(self.program):
            for number in range({"signals": 2, "any": 1}.get(kind, 0)):
                signal(at, f"{at} #{number}")
            if kind == "update":
                update(self.run_id, at, at)

    def answer(self):
        """Decide each approval that is open, and call each hook once. True when the run has ended."""
        for approval in Approval.objects.open().exclude(title="withdrawn"):
            decide(approval.pk, self.user, approved=True, comment=approval.title)
        for hook in Webhook.objects.filter(last_called_at=None, revoked_at=None):
            webhook_store.receive(hook, '"called"', [], "")
        return not Run.objects.unfinished().exists()

    def work(self, kind, at):
        self.executions.append((at, current_step().idempotency_key))
        if kind != "atomic":
            self.in_step()
        if kind == "fail" or (kind == "flaky" and current_step().attempt == 1):
            raise ValueError(at)
        return at

    async def got(self, call):
        return await call if self.is_async else call

    def step(self, ctx, kind, at):
        limit = self.limit if kind in ("limited", "flaky") else None
        options = step(name=at, atomic=kind == "atomic", retries=int(kind == "flaky"), backoff="5ms", limit=limit)
        return self.got(ctx.step(options(partial(self.work, kind, at))))

    async def leaf(self, ctx, kind, at):
        got = self.got
        match kind:
            case "sleep":
                return await got(ctx.sleep("5ms"))
            case "signals":
                return [await got(ctx.wait_for_signal(at)), await got(ctx.wait_for_signal(at, timeout="1d"))]
            case "update":
                return await got(ctx.on_update(at))
            case "any":
                return await got(ctx.wait_for_any({"sent": at, "never": f"never {at}"}))
            case "map":
                return await got(ctx.map("quick", ["a", "b"], concurrency=1))
            case "patch":
                return await self.step(ctx, kind, at if ctx.patched(at) else "unpatched")
            case "event":
                return await got(ctx.set_event(at, at))
            case "withdrawn":
                return await got((await got(ctx.request_approval("withdrawn"))).close())
        try:
            return await self.step(ctx, kind, at)
        except StepError as error:
            return error.message

    async def run(self, ctx, node, at):
        if isinstance(node, str):
            return await self.leaf(ctx, node, at)
        kind, got = node[0], self.got
        parts = [partial(self.run, ctx, each, f"{at}.{index}") for index, each in enumerate(node[1])]

        def branch(part):
            return part if self.is_async else lambda: finish(part())

        async def in_turn():
            return [await each() for each in parts]

        match kind:
            case "in turn":
                return await in_turn()
            case "finally":
                try:
                    return await in_turn()
                finally:
                    await self.step(ctx, "step", at)
            case "handles":
                child, hook = await got(ctx.start_child("quick", at)), await got(ctx.webhook())
                approval, inner = await got(ctx.request_approval(at)), await in_turn()
                return [inner, await got(child.wait()), await got(hook.wait()), (await got(approval.wait())).comment]
            case "race":
                losers = {"timer": partial(ctx.sleep, "9d"), "signal": partial(ctx.wait_for_signal, f"never {at}")}
                return await got(ctx.race({**losers, "winner": branch(in_turn)}))
            case "gather":
                return await asyncio.gather(*(each() for each in parts))
            case "task group":
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(each()) for each in parts]
                return [each.result() for each in tasks]
            case "timeout":
                async with asyncio.timeout(3600):
                    return await in_turn()
        return await got(ctx.parallel(list(map(branch, parts)), concurrency=2 if kind == "narrow" else None))

    def ending(self):
        run = get_run(self.run_id)
        assert run.status == "completed", run.error
        assert not (run.checkpoints.open().exists() or SignalWaiter.objects.exists())
        # A callback that was waiting when its hook was rewound away is kept, as unread.
        unclaimed = BufferedSignal.objects.filter(run=None).exclude(token__startswith=UNREAD_PREFIX)
        assert not (SetAside.objects.awaiting_redelivery().exists() or unclaimed.exists())
        assert not LimitTicket.objects.filter(state__in=["waiting", "admitted"]).exists()
        calls = sorted(run.checkpoints.values_list("kind", "name", "status"))
        return run.result, calls, dict(run.events.values_list("key", "value"))

    def steps(self):
        return set(
            get_run(self.run_id).checkpoints.filter(kind="step").exclude(ended_at=None).values_list("name", flat=True)
        )


@pytest.mark.parametrize("is_async", [False, True])
def test_a_run_that_is_rewound_to_any_position_ends_as_a_fresh_one(durable, admin_user, is_async):
    def play(world, rounds=200):
        for _ in range(rounds):
            durable.advance("5ms")
            if world.answer():
                break

    @settings(max_examples=3, phases=[Phase.explicit, Phase.generate])
    @given(
        program=programs(is_async), stage=st.sampled_from(["ended", "halfway", "cancelled"]), rounds=st.integers(1, 2)
    )
    @example(program=EVERYTHING, stage="ended", rounds=0)
    @example(program=("handles", ["step", ("parallel", ["flaky", "sleep"])]), stage="halfway", rounds=0)
    @example(program=("handles", ["step", ("parallel", ["flaky", "sleep"])]), stage="cancelled", rounds=0)
    def check(program, stage, rounds):
        world = World(program, is_async, admin_user)
        world.begin(), play(world)
        fresh = world.ending()
        if stage != "ended":
            world.begin(), durable.drain(), play(world, rounds)
        if stage == "cancelled":
            cancel(world.run_id)
        before, done = list(world.executions), world.steps()
        for position in list(get_run(world.run_id).checkpoints.values_list("position", flat=True)):
            with transaction.atomic():
                world.executions.clear()
                rewind(world.run_id, position)
                kept, aside = world.steps(), SetAside.objects.filter(run=world.run_id)
                assert position in aside.values_list("position", flat=True)
                assert not any(problem for _, problem in code_check.check())
                play(world)
                assert world.ending() == fresh, position
                again = {at for at, _ in world.executions}
                assert done - kept <= again and not kept & again
                assert not {(at, key) for at, key in world.executions if at in done} & set(before)
                transaction.set_rollback(True)

    check()


@pytest.mark.parametrize("is_async", [False, True])
def test_so_it_does_when_a_worker_is_in_mid_step(transactional_db, admin_user, is_async):
    def play(world):
        world.begin()
        eventually(lambda: call_command("durable_worker", "--once", verbosity=0) or world.answer())
        return world.ending()

    @settings(max_examples=2, phases=[Phase.generate])
    @given(program=programs(is_async), seed=st.integers(0, 99))
    def check(program, seed):
        world = World(("in turn", [("parallel", [program, "flaky"]), "step"]), is_async, admin_user)
        fresh, draw = play(world), random.Random(seed)
        # A step that is not atomic has the run rewound, from another connection, and then returns its result.
        turns, rewound = count(), []

        def interfere():
            positions = list(get_run(world.run_id).checkpoints.values_list("position", flat=True))
            rewind(world.run_id, draw.choice(positions or [1]))
            rewound.append(True)

        def in_step():
            with one_at_a_time:
                if next(turns) % 2 and len(rewound) < 6:
                    in_thread(interfere).result(PATIENCE)

        world.in_step = in_step
        assert play(world) == fresh and rewound

    one_at_a_time = threading.Lock()
    check()
