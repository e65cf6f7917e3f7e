"""Events and updates."""

from decimal import Decimal

import pytest
from django.core.exceptions import ValidationError

from django_durable import RunNotFoundError, SignalTimeoutError, get_event, signal, start, update, workflow
from django_durable.models import BufferedSignal


@pytest.fixture
def basket(durable):
    @workflow
    def basket(ctx, limit: int):
        total = Decimal(0)
        while True:
            try:
                total += ctx.on_update("add", timeout="1h", schema=Decimal)
            except SignalTimeoutError:
                return total
            ctx.set_event("total", total)

    @basket.validator("add")
    def within_limit(run, payload):
        if Decimal(payload) > run.input:
            raise ValidationError("That is over the limit.")

    return basket


def test_an_event_has_its_latest_value_in_json_form_also_after_the_end(durable, basket):
    run = start(basket, 10)
    assert (get_event(run.id, "total"), get_event(run.id, "total", 0)) == (None, 0)
    for amount, total in [("1.5", "1.5"), (Decimal(2), "3.5")]:
        assert update(run.id, "add", amount) == (True, None)
        durable.drain()
        assert get_event(run.id, "total") == total
    durable.advance("1h")
    assert run.wait().result == get_event(run.id, "total") == "3.5"


def test_an_event_of_none_is_not_the_default(durable):
    @workflow
    def clears(ctx):
        ctx.set_event("key", None)

    assert get_event(start(clears).wait().id, "key", "unset") is None


def test_a_rejected_update_stores_nothing_and_wakes_nothing(durable, basket):
    run = start(basket, 10)
    durable.drain()
    assert update(run.id, "add", 11) == (False, "That is over the limit.")
    assert (durable.drain(), BufferedSignal.objects.count()) == (0, 0)


def test_a_reason_names_the_fields_and_a_validator_that_returns_false_rejects(basket):
    @basket.validator("address")
    def complete(run, payload):
        if payload is None:
            raise ValidationError({"street": "Required.", "town": "Required."})
        return False

    run = start(basket, 1)
    assert update(run.id, "address") == (False, "street: Required. town: Required.")
    assert not update(run.id, "address", {}).accepted


def test_early_updates_are_buffered_and_private_to_their_run(durable, basket):
    one, other = start(basket, 10), start(basket, 10)
    update(one.id, "add", 1), update(one.id, "add", 2), signal("add", 4)
    durable.advance("1h")
    assert (one.wait().result, other.wait().result) == ("3", "0")


def test_an_update_for_an_ended_run_is_rejected(durable):
    result = update(start("quick").wait().id, "add", 1)
    assert (result.accepted, BufferedSignal.objects.count()) == (False, 0)
    assert "ended" in result.reason


@pytest.mark.parametrize("ask", [update, get_event])
def test_an_unknown_run_is_an_error(db, ask):
    with pytest.raises(RunNotFoundError):
        ask("nobody", "name")
