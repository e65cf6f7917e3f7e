"""What was accepted for a run is delivered, or is shown as unread."""

import pytest

from django_durable import get_run, retry, rewind, signal, signal_with_start, start, stats, update, workflow
from django_durable.features.monitoring.attention import needing_attention
from django_durable.models import BufferedSignal, Run, Webhook
from django_durable.signals.sending import discard_signals
from tests.helpers.providers import buffered, post
from tests.helpers.shorthand import job


def unread():
    return stats()["left_signals_unread"], [run.pk for run in needing_attention(Run.objects.all(), 0)]


def reads_one(ctx, then):
    value = ctx.webhook().wait()
    if then == "continues":
        ctx.continue_as_new("ends")
    ctx.wait_for_signal("go")
    return value


@pytest.mark.parametrize("then", ["continues", "ends", "is rewound", "is restarted"])
def test_a_callback_that_its_run_never_reads_needs_attention_until_it_is_deleted(durable, admin_client, then):
    run = job(reads_one, then)
    durable.drain()
    url = Webhook.objects.get().url
    assert [post(url, body).status_code for body in (b"1", b"2")] == [202, 202]
    assert unread() == (0, [])
    durable.drain()
    if then == "is rewound":
        rewind(run.pk, 1)
    elif then != "continues":
        signal("go"), durable.drain()
    if then == "is restarted":
        start("job", "ends", run_id=run.pk, restart=True)
    durable.drain()
    assert (buffered(), unread()) == ([2], (1, [run.pk]))
    assert "without reading a callback or an update" in admin_client.get("/admin/django_durable/run/").text
    discard_signals(BufferedSignal.objects.all())
    assert (buffered(), unread()) == ([], (0, []))


def test_an_update_that_no_wait_takes_is_unread_until_a_retry_takes_it(durable):
    down = [True]

    def fails_first(ctx):
        ctx.wait_for_signal("go")
        ctx.step(lambda: 1 / (not down))
        return ctx.on_update("address")

    run = job(fails_first)
    assert update(run.pk, "address", "New Street")
    signal("go"), durable.drain()
    assert stats()["left_signals_unread"] == 1
    down.clear(), retry(run.pk)
    assert (run.wait().result, unread()) == ("New Street", (0, []))


def test_a_restarted_run_does_not_take_the_update_of_the_one_before(durable):
    listens = workflow(name="listens")(lambda ctx, does: ctx.on_update("address") if does else None)
    start(listens, False, run_id="r")
    update("r", "address", "for the first", idempotency_key="k")
    durable.drain()
    start(listens, True, run_id="r", restart=True)
    update("r", "address", "for the first", idempotency_key="k")
    durable.drain()
    assert (get_run("r").status, buffered(), unread()) == ("suspended", ["for the first"], (1, ["r"]))


def test_signal_with_start_on_an_ended_run_is_unread_until_a_run_takes_it(durable):
    once = workflow(name="once")(lambda ctx: ctx.wait_for_signal("t"))
    for number in 1, 2:
        signal_with_start(once, run_id="r", token="t", payload=number)
        durable.drain()
    assert (get_run("r").result, unread()) == (1, (1, ["r"]))
    assert (start(once, run_id="r", restart=True).wait().result, unread()) == (2, (0, []))
