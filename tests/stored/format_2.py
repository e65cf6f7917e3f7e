"""The workflows and runs that format 2 added. They stand for users' code, and so must keep working as they are.

No app imports this module, since some of its workflows break rules that came later.
"""

import asyncio
from datetime import date
from decimal import Decimal
from functools import partial

import django
from django import forms
from django.contrib.auth.models import Group, User
from django.db.models import Q
from django.utils import timezone

import django_durable as durable
from django_durable import Limit, current_step, step, workflow
from django_durable.models import Approval
from tests.app.flows.worker import mark
from tests.app.models import Mark
from tests.helpers import needs

HAS_TASKS = django.VERSION >= (6,)
HAS_AGENTS = needs.expects("pydantic_ai")
RETRIES = {"retries": 1, "backoff": "1h"}
TASKS = {"default": {"BACKEND": "django_durable.contrib.tasks.DurableBackend", "OPTIONS": RETRIES}}
WATCH = ["app.Mark"]
PLAINLY_STARTED = "branches async rationed subscriber quorum stream rewound collecting carelessly agent"


class AmountForm(forms.Form):
    amount = forms.DecimalField()


@step(limit=Limit("stored rate", rate="1/h"))
def rationed(name: str) -> str:
    return name


@step(retries=1, backoff="1h")
def narrate() -> int:
    current_step().emit(f"attempt {current_step().attempt}")
    if current_step().attempt == 1:
        raise ConnectionError("Once more.")
    return current_step().attempt


@workflow
def stored_branches(ctx):
    def nap():
        ctx.step(str, "before the nap")
        ctx.sleep("1h")
        return ctx.patched("after the nap")

    def listen():
        return ctx.race({"signal": partial(ctx.wait_for_signal, "branch"), "late": partial(ctx.sleep, "30 days")})

    return ctx.parallel({"nap": nap, "listen": listen, "done": partial(ctx.step, int, "3")})


@workflow
async def stored_async(ctx):
    async def fail():
        await ctx.step(int, "never awaited")

    unawaited = asyncio.create_task(fail())
    first, _ = await asyncio.gather(ctx.step(int, "1"), asyncio.sleep(3600))
    async with asyncio.timeout(86400):
        return [first, await ctx.wait_for_signal("async"), unawaited.done()]


@workflow(limit=Limit("stored runs", concurrency=1))
def stored_limited(ctx):
    ctx.sleep("1h")
    return ctx.run_id


@workflow
def stored_rationed(ctx):
    return [ctx.step(rationed, name) for name in ("now", "in an hour")]


@workflow
def stored_scheduled(ctx, amount: Decimal):
    return ctx.step(mark, f"scheduled {amount * 2}")


@workflow
def stored_subscriber(ctx):
    news = ctx.subscribe("news")
    return [news.wait(), news.wait(), news.wait()]


@workflow
def stored_watcher(ctx, pk: int):
    ctx.wait_until(Mark, pk, Q(key="seen"), recheck="30 days")
    return "seen"


@workflow
def stored_quorum(ctx):
    approval = ctx.request_approval("Both?", form=AmountForm, users=[101], quorum=2, exclude=[103])
    approval.escalate(groups=["board"])
    decision = approval.wait()
    return [[vote.username, vote.data["amount"] * 2] for vote in decision.votes]


@workflow
def stored_stream(ctx):
    return ctx.step(narrate)


@workflow
def stored_rewound(ctx):
    first = ctx.step(str, "kept")
    ctx.step(mark, "rewound")
    ctx.sleep("1h")
    return [first, ctx.wait_for_signal("rewound")]


@workflow
def stored_rewound_to_a_signal(ctx):
    payload = ctx.wait_for_signal("offered")
    ctx.sleep("1h")
    return payload


@workflow
def stored_collecting(ctx):
    results = ctx.map("stored_child", [0, -1, 1], return_exceptions=True)
    return [each.status if isinstance(each, Exception) else each for each in results]


@workflow
def stored_delayed(ctx):
    return "later"


@workflow
def stored_carelessly(ctx):
    """It does all that later formats stop."""
    year, marks = timezone.now().year, Mark.objects.filter(key="never").count()
    before, order = ctx.step(lambda: Decimal("1.5")), {}
    ctx.step(order.update, changed=True)
    if ctx.request_approval("Rejected", groups=["board"]).wait():
        ctx.step(str, "paid although it was rejected")
    payload = ctx.wait_for_signal("careless")
    return [year > 2000, marks, before * 2, ctx.step(lambda: {1: date(2030, 1, 2)})["1"], payload * 2, order]


if HAS_AGENTS:
    from pydantic_ai import Agent
    from pydantic_ai.models.test import TestModel

    from django_durable.contrib.pydantic_ai import Durability

    model = TestModel(custom_output_text="Refunded.")
    clerk = Agent(model, name="clerk", capabilities=[Durability(approval={"groups": ["board"]})])

    @clerk.tool_plain
    def look_up() -> str:
        return "found"

    @clerk.tool_plain(requires_approval=True)
    def refund() -> None:
        mark("refunded")

    @workflow
    async def stored_agent(ctx):
        return (await clerk.run("Refund it.")).output


def make_board():
    """Fixtures hold only our own tables, so whoever loads them makes these rows again."""
    board = Group.objects.create(name="board")
    members = [User.objects.create(pk=pk, username=name) for pk, name in ((101, "ann"), (102, "ben"))]
    board.user_set.set(members)
    return members


def make_watched_row():
    return Mark.objects.create(pk=1000, key="unseen")


def write_waiting_runs():
    """It needs Django 6 and pydantic-ai, and the settings TASKS and WATCH."""
    from tests.app import jobs

    ann, _ = make_board()
    for name in PLAINLY_STARTED.split():
        durable.start(f"stored_{name}", run_id=name)
    durable.start(stored_rewound_to_a_signal, run_id="offered")
    durable.start(stored_watcher, make_watched_row().pk, run_id="watcher")
    durable.start(stored_limited, run_id="has the slot")
    durable.start(stored_limited, run_id="waits for the slot")
    durable.start(stored_delayed, run_id="delayed", delay="1h", priority=5)
    durable.schedule("every three hours", stored_scheduled, Decimal("2.5"), every="3h")
    durable.schedule("paused", stored_scheduled, Decimal(0), cron="* * * * *", paused=True)
    jobs.flaky.enqueue(1)
    durable.signal("offered", "offered again")
    durable.tick()
    durable.broadcast("news", "read")
    durable.decide(Approval.objects.get(run="quorum").pk, ann, approved=True, data={"amount": "1.5"})
    durable.decide(Approval.objects.get(run="carelessly").pk, ann, approved=False)
    durable.rewind("rewound", "mark")
    durable.tick()


def write_unclaimed_work():
    """No worker has seen any of this."""
    from tests.app import jobs

    durable.rewind("offered", 1)
    durable.broadcast("news", "not routed")
    durable.signal_with_start("awaits", "restart", run_id="restarted", token="restart", payload=1, restart=True)
    durable.signal("branch", "in time", ttl="1h")
    jobs.echo.enqueue("not begun")
