"""Parents, children and cancels that cross."""

import pytest
from django.db import transaction

from django_durable import ChildError, cancel, get_run, retry, signal, start, tick, workflow
from django_durable.models import BufferedSignal, Run
from tests.app.flows.neighbours import ask
from tests.helpers.processes import PATIENCE, eventually, in_thread

WAITING = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"


@pytest.mark.parametrize("compensate", [False, True])
def test_a_cancel_wins_against_an_atomic_step_that_signals_the_child(postgres_only, transactional_db, gate, compensate):
    run = start("signals_its_child", gate.path)
    tick()
    signal("parent")
    ticking = in_thread(tick)
    gate.reached()
    cancelling = in_thread(cancel, run.id, compensate=compensate)
    eventually(lambda: ask(WAITING))
    gate.open()
    assert cancelling.result(PATIENCE)
    ticking.result(PATIENCE)
    tick()
    assert (list(Run.objects.values_list("status", flat=True)), len(gate.arrivals)) == (["cancelled"] * 2, 1)


def test_a_cancel_outlasts_a_deadlock_with_a_view_that_locks_the_family_upwards(postgres_only, transactional_db):
    run = start(workflow(name="parent")(lambda ctx: ctx.start_child("awaits", "child").wait()))
    tick()
    with transaction.atomic():
        ask("SET LOCAL deadlock_timeout = '1h'")
        signal("child")
        cancelling = in_thread(cancel, run.id)
        eventually(lambda: in_thread(ask, WAITING).result())
        Run.objects.filter(pk=run.id).lock_unfinished()
    assert cancelling.result(PATIENCE)


@pytest.mark.parametrize("how", ["plainly", "with compensation", "as format 1 did"])
def test_a_child_that_is_retried_hears_that_its_own_child_was_cancelled(durable, how):
    broken = [True]

    @workflow
    def middle(ctx):
        below = ctx.start_child("awaits", "never")
        ctx.step(lambda: 1 / (not broken))
        try:
            below.wait()
        except ChildError as error:
            return error.status

    @workflow
    def top(ctx):
        ctx.start_child(middle)
        ctx.sleep("1d")

    run = start(top)
    durable.drain()
    cancel(run.id, compensate=how == "with compensation")
    durable.drain()
    if how == "as format 1 did":
        BufferedSignal.objects.filter(run=run.children.get().pk).delete()
    broken.clear()
    assert retry(run.children.get().pk)
    assert get_run(run.children.get().pk).wait().result == "cancelled"
    assert not BufferedSignal.objects.filter(run=run.children.get().pk).exists()
