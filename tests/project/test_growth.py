"""The cost of one job stays the same when there is ten times as much beside it."""

from datetime import timedelta

import pytest

from django_durable import Limit, broadcast, signal, start, step, workflow
from django_durable.features.limits.models import LimitTicket
from django_durable.features.retention import pruning
from django_durable.models import Broadcast, Run
from django_durable.signals import routing
from tests.helpers.queries import statements
from tests.helpers.shorthand import job


def test_a_large_rates_window_takes_few_rows_and_is_kept_exactly(durable):
    times = []
    call = step(name="call", limit=Limit("daily", rate="300/day"))(lambda: times.append(1))
    calls = workflow(name="calls")(lambda ctx, count: [ctx.step(call) for _ in range(count)])
    for _ in range(3):
        start(calls, 110)
        durable.advance("1h")
    assert (len(times), LimitTicket.objects.filter(state="spent").count()) == (300, 3)
    durable.advance("20h 59m")
    assert len(times) == 300
    durable.advance("2m")
    assert len(times) == 330
    durable.advance("2 days")
    assert not LimitTicket.objects.exists()


@pytest.mark.parametrize("count", [40, 400])
def test_broadcasts_that_nobody_hears_take_the_router_a_few_statements(durable, count):
    for number in range(count):
        broadcast(f"topic {number}")
    signal("after them")
    with statements() as seen:
        routing.route_all()
    assert (len(seen) <= 12, Broadcast.objects.count()) == (True, count)


@pytest.mark.parametrize("kept", [300, 3000])
def test_pruning_searches_past_the_runs_that_it_keeps_only_twice(durable, kept):
    parent = job(lambda ctx: ctx.sleep("1000d"))
    ended = {"workflow": "w", "status": "completed", "created_at": 0, "ended_at": 1}
    Run.objects.bulk_create(Run(id=f"kept {number}", parent=parent, **ended) for number in range(kept))
    Run.objects.bulk_create(Run(id=f"old {number}", **ended) for number in range(1000))
    with statements() as seen:
        assert pruning.prune(timedelta(days=1), signals=False, dry_run=False)["runs"] == 1000
    searches = [sql for sql, _ in seen if '"durable_runs"."ended_at" <=' in sql]
    assert sum('"durable_runs"."id" IN' not in sql for sql in searches) == 2
    assert parent.children.count() == kept
