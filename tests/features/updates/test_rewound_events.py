"""A rewind gives each event the value that it had."""

import pytest

from django_durable import get_event, rewind, signal
from django_durable.features.updates.models import EarlierEvent
from tests.helpers.shorthand import job


def order(ctx, is_first):
    if is_first:
        ctx.set_event("status", "new")
        ctx.continue_as_new(False)
    for status in "paid", None, "shipped":
        ctx.wait_for_signal(str(status))
        ctx.set_event("status", status)
        ctx.set_event(f"was {status}", True)


@pytest.mark.parametrize(("to", "status"), [("paid", "new"), ("None", "paid"), ("shipped", None)])
def test_an_event_goes_back_to_its_earlier_value(durable, to, status):
    run = job(order, True)
    signal("paid"), signal("None"), signal("shipped"), run.wait()
    rewind(run.pk, to, redeliver=False)
    assert (get_event(run.pk, "status", "unset"), get_event(run.pk, "was shipped", "unset")) == (status, "unset")
    for each in "paid", "None", "shipped":
        signal(each)
    assert (run.wait().status, get_event(run.pk, "status"), EarlierEvent.objects.count()) == ("completed", "shipped", 6)
