"""The builder."""

import inspect
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal

import pytest
from django.utils import timezone

from django_durable import (
    ConfigError,
    PayloadError,
    create_workflow,
    current_step,
    retry,
    signal,
    start,
    step,
    workflow,
)


@dataclass
class TrialInput:
    user_id: int
    days: int = 14


@pytest.fixture
def trial(durable):
    def provision(s) -> Decimal:
        return Decimal("9.90") * s.input.user_id

    def convert(s):
        return {"paid": s.prev, "price": repr(s.steps["start-trial"]), "names": list(s.steps)}

    return (
        create_workflow("built-trial", input=TrialInput)
        .step("start-trial", provision)
        .sleep("trial-period", "14d")
        .wait_for_signal("paid", lambda s: f"paid:{s.input.user_id}", timeout="7d", on_timeout=None)
        .step("charge-or-expire", convert)
    )


def test_each_entry_is_a_checkpoint_under_its_name_and_the_last_output_is_the_result(durable, trial):
    run = start(trial, {"user_id": 2})
    durable.advance("15d")
    assert signal("paid:2", "card").delivered
    names = ["start-trial", "trial-period", "paid"]
    assert run.wait().result == {"paid": "card", "price": "Decimal('19.80')", "names": names}
    assert [each.name for each in run.checkpoints.all()] == [*names, "charge-or-expire"]
    assert [each.kind for each in run.checkpoints.all()] == ["step", "sleep", "signal", "step"]


def test_at_its_deadline_a_wait_outputs_on_timeout(durable, trial):
    run = start("built-trial", TrialInput(2))
    durable.advance("21d")
    assert run.wait().result["paid"] is None


def test_without_on_timeout_the_deadline_fails_the_run_and_retry_waits_again(durable):
    run = start(create_workflow("strict").wait_for_signal("paid", "token", timeout="1d"))
    durable.advance("1d")
    assert (run.wait().status, "Nothing arrived for 'token'" in run.error) == ("failed", True)
    retry(run.id)
    signal("token", 1)
    assert run.wait().result == 1


def test_the_input_is_validated_at_the_start(trial):
    with pytest.raises(PayloadError, match="does not fit TrialInput: user_id"):
        start(trial, {"user_id": "ann"})


def test_it_takes_the_options_of_any_workflow(durable):
    run = start(create_workflow("options", version=2, queue="slow").step("echo", lambda s: s.input), [1]).wait()
    assert (run.version, run.queue, run.result) == (2, "slow", [1])


def test_prev_passes_through_a_sleep_unchanged(durable):
    flow = create_workflow("through").step("a", lambda s: [1]).sleep("b", 1000).step("c", lambda s: [*s.prev, 2])
    run = start(flow)
    durable.advance("1s")
    assert run.wait().result == [1, 2]


def test_a_duration_may_be_a_function_of_the_state(durable):
    flow = (
        create_workflow("computed", input=TrialInput)
        .sleep("trial", lambda s: f"{s.input.days}d")
        .wait_for_signal("paid", "token", timeout=lambda s: timedelta(hours=s.input.days), on_timeout="expired")
    )
    began = timezone.now()
    run = start(flow, TrialInput(1, days=3))
    durable.advance("1w")
    assert (run.wait().result, run.ended_at - began) == ("expired", timedelta(days=3, hours=3))


def test_an_entry_keeps_its_steps_options_and_a_waits_schema(durable):
    @step(retries=1)
    def double(s):
        if current_step().attempt == 1:
            raise ConnectionError
        return s.prev * 2

    run = start(create_workflow("typed").wait_for_signal("amount", "token", schema=Decimal).step("double", double))
    signal("token", "1.5")
    durable.advance("2s")
    assert run.wait().result == "3.0"


def test_what_a_step_changes_in_the_state_is_not_kept_since_replay_could_not_repeat_it(durable):
    flow = (
        create_workflow("mutating")
        .step("list", lambda s: [1])
        .step("spoil", lambda s: [s.prev.append(2), s.input.append(2)])
        .step("read", lambda s: [s.steps["list"], s.input])
    )
    assert start(flow, [0]).wait().result == [[1], [0]]


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda flow: flow.sleep("a", "2 months"), "months or years"),
        (lambda flow: flow.sleep("a", timedelta(days=-1)), "is negative"),
        (lambda flow: flow.wait_for_signal("a", "token", timeout="soon"), "not a duration"),
        (lambda flow: flow.wait_for_signal("a", "durable:x"), "reserved"),
        (lambda flow: flow.step("a", len).sleep("a", "1s"), "two entries named 'a'. Rename one"),
        (lambda flow: flow.step("a", "text"), "needs a function"),
        (lambda flow: flow.step("", len), "entry name is empty"),
        (lambda flow: create_workflow(flow.name), r"already defined in tests\.features\.builder\.test_builder"),
    ],
)
def test_a_mistake_is_refused_at_definition(define, message):
    with pytest.raises(ConfigError, match=message):
        define(create_workflow("mistaken"))


def test_the_builder_takes_every_option_of_a_workflow():
    options = set(inspect.signature(workflow).parameters) - {"fn"}
    assert options <= set(inspect.signature(create_workflow).parameters)
