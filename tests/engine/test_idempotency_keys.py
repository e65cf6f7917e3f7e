"""An idempotency key follows its call, whatever comes to stand before it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from django_durable import cancel, current_step, get_run, start, step, tick, workflow
from django_durable.definition import registry
from django_durable.models import Run
from tests.app.models import Mark


@pytest.fixture
def killed_in_charge(worker, gate):
    process, run = worker(), start("charges", gate.path)
    gate.reached()
    process.kill()
    gate.open()
    Run.objects.update(due_at=0)
    return run


def keys():
    return [tuple(each.split()) for each in Mark.objects.order_by("pk").values_list("key", flat=True)]


def test_an_undo_step_does_not_get_the_key_of_a_step_that_was_cut_short(killed_in_charge):
    cancel(killed_in_charge.id, compensate=True)
    tick()
    charge, refund = keys()
    assert (charge[0], refund[0], charge[1] != refund[1]) == ("charge", "refund", True)


def test_a_step_keeps_its_key_when_a_patch_goes_ahead_of_it(killed_in_charge, monkeypatch):
    monkeypatch.setenv("TEST_PATCHED", "1")
    tick()
    first, audit, second = keys()
    assert first == second and audit[1] != first[1]


def test_a_run_of_the_first_format_keeps_its_keys_until_it_continues_as_new(durable):
    seen = []

    @workflow
    def old(ctx, again: bool):
        ctx.sleep(0)
        ctx.step(lambda: seen.append(current_step().idempotency_key))
        if again:
            ctx.continue_as_new(False)

    run = start(old, True)
    Run.objects.update(format=1)
    durable.drain()
    assert (seen[0], len(seen[1]), get_run(run.id).format) == (f"{run.generation}-2", 32, 3)


@given(st.lists(st.sampled_from("abc"), max_size=8), st.data())
def test_calls_of_other_names_never_move_a_key(durable, names, data):
    padded = list(names)
    for other in data.draw(st.lists(st.sampled_from(["x", "y", "sleep"]), max_size=4)):
        padded.insert(data.draw(st.integers(0, len(padded))), other)

    def note(name):
        return step(name=name)(lambda: current_step().idempotency_key)

    def keys_of(calls):
        run = start("plan", calls)
        Run.objects.filter(pk=run.id).update(generation="same")
        return [key for name, key in zip(calls, run.wait().result, strict=True) if name in names]

    if ("plan", 1) not in registry.workflows:
        workflow(name="plan")(lambda ctx, calls: [ctx.sleep(0) if n == "sleep" else ctx.step(note(n)) for n in calls])
    assert keys_of(names) == keys_of(padded)
    assert len(set(keys_of(names))) == len(names)
