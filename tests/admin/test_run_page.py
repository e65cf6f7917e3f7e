"""A run's page says where the run is, why, and what to press."""

import re
import time
from functools import partial
from html import unescape

import pytest
from hypothesis import given
from hypothesis import strategies as st

import django_durable as api
from django_durable import Limit, current_step, instants, start, step, tick, workflow
from django_durable.admin.time_axis import Span, TimeAxis
from django_durable.models import BufferedSignal, Checkpoint, Run
from django_durable.presentation.formatting import format_duration
from testproject.shop.models import Order
from tests.helpers.admin import ADMIN, listed, page_of, text_of
from tests.helpers.markers import NEW_KEY, OLD_KEY, configure, storages_in
from tests.helpers.processes import eventually

SECOND = instants.SECOND


def section(page, name):
    return re.search(f'<section[^>]* id="{name}".*?</section>', page.text, re.DOTALL)[0]


def whole_values(client, page):
    links = re.findall(r'href="([^"]*)">Show the whole value', page.text)
    return [client.get(unescape(each)).context["text"] for each in links]


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.012, "12ms"), (1.6, "1.6s"), (2.44, "2.4s"), (3, "3s"), (9.97, "10s"), (149, "2m 29s")]
)
def test_a_duration_has_two_significant_figures(seconds, text):
    assert format_duration(round(seconds * SECOND)) == text


@pytest.mark.parametrize("atomic", [False, True])
def test_the_latest_ten_attempts_are_shown_and_running_is_told_from_waiting(durable, admin_client, atomic):
    tries = []

    @step(retries=10, backoff="1s", atomic=atomic)
    def flaky():
        tries.append(None)
        if len(tries) < 12:
            raise ConnectionError(f"try {len(tries)} <b>")

    run = start(workflow(name="flakes")(lambda ctx: [ctx.step(str), ctx.step(flaky)]), run_id="r")
    while api.get_run("r").status != "failed":
        durable.advance("1d")
    api.retry("r")
    assert run.wait().status == "completed"
    page = admin_client.get(page_of("r"))
    row = page.context["timeline"]["rows"][1]
    expected = [(number, f"ConnectionError: try {number} <b>") for number in range(3, 12)]
    assert [(each["number"], each["error"]) for each in row["attempts"]] == [*expected, (12, "")]
    assert re.search(r"ran [\d.]+m?s, waited \d+[dhm]", text_of(page)) and "try 3 &lt;b&gt;" in page.text
    # A step that succeeds at once stores nothing for this.
    assert run.checkpoints.values_list("error", "detail").first() == (None, None)


def test_time_in_a_limits_queue_is_not_time_spent_running(durable, admin_client):
    limited = step(limit=Limit("hourly", rate="1/h"), name="limited")(lambda: None)
    start(workflow(name="queues")(lambda ctx: [ctx.step(limited), ctx.step(limited)]), run_id="r")
    durable.drain(), durable.advance("1h")
    assert re.search(r"ran [\d.]+m?s, waited (1h|59m)", text_of(admin_client.get(page_of("r"))))


def test_a_step_in_flight_is_shown_with_its_branch_its_worker_and_its_time(worker, gate, admin_client):
    process = worker()
    run = start("beside_a_step", gate.path)

    def in_flight():
        return admin_client.get(page_of(run.id)).context["timeline"]["in_flight"]

    [row] = eventually(in_flight)
    assert (row["step"].name, row["step"].keys) == ("pass_gate", ["0"])
    assert re.search(
        rf"Running On worker \S+:{process.pid} [\d.]+m?s so far", text_of(admin_client.get(page_of(run.id)))
    )
    gate.open(), api.signal("t", "done")
    run.wait("20s")
    assert in_flight() == []


def test_150_branches_are_on_one_axis_with_the_longest_step_marked(durable, admin_client):
    @workflow
    def fans_out(ctx):
        ctx.parallel({f"shop {number}": partial(ctx.step, str, number) for number in range(150)})
        ctx.sleep("2d")

    run = start(fans_out, run_id="r")
    durable.drain(), durable.advance("2d")
    slow = run.checkpoints.get(position=77)
    began = instants.from_datetime(slow.ended_at) - 60 * SECOND
    run.checkpoints.filter(pk=slow.pk).update(created_at=began)
    page = admin_client.get(page_of("r"))
    rows = page.context["timeline"]["rows"]
    widths = {row["checkpoint"].position: float(row["bar"].width[:-1]) for row in rows}
    assert len(widths) == 151 and widths[77] > 60 and widths[151] < 20
    assert [row["checkpoint"].position for row in rows if row["is_longest"]] == [77]
    assert f"Longest step: {slow.branch[0]} / str , 1m" in text_of(page) and "compressed" in text_of(page)


SPANS = st.lists(st.builds(lambda at, length: Span(at, at + length), *[st.integers(0, 10**13)] * 2), max_size=8)


@given(SPANS.filter(bool), SPANS)
def test_bars_keep_their_order_and_stay_on_the_axis(waits, running):
    axis = TimeAxis([*waits, *running], running)
    bars = [[float(each[:-1]) for each in axis.bar(span)] for span in sorted([*waits, *running])]
    assert all(0 <= left < left + width <= 100.02 for left, width in bars)
    assert [left for left, _ in bars] == sorted(left for left, _ in bars)


def test_a_rewind_shows_the_earlier_endings_and_children_as_set_aside(durable, admin_client):
    fixed = []
    share = workflow(name="share")(lambda ctx, number: ctx.step(lambda: 6 // (number + len(fixed))))

    @workflow
    def shares(ctx):
        return [ctx.start_child(share, 1).wait(), ctx.map(share, [0, 1])]

    run = start(shares, run_id="r").wait()
    fixed.append(True)
    for _ in range(2):
        api.rewind("r", 1)
        old = set(run.children.values_list("pk", flat=True))
        assert run.wait().status == "completed"
    page = admin_client.get(page_of("r"))
    assert [each["summary"].partition(":")[0] for each in page.context["endings"]] == ["", "ChildError"]
    assert re.sub(r"\s", "", page.context["endings"][0]["result"]["text"]) == "[3,[6,3]]"
    assert {each.pk for each in page.context["children_set_aside"]} == old
    assert not any(pk in section(page, "children") for pk in old) and len(page.context["children"]) == 3
    rows = admin_client.get(f"{ADMIN}/run/?parent=r").context["cl"].result_list
    assert [each.is_set_aside for each in rows] == [False] * 3 + [True] * 6


def test_the_likely_actions_stand_out_and_the_others_are_in_the_menu(durable, admin_client):
    start("awaits", "paid", run_id="signal"), start("awaits", "approve:1", run_id="approval")
    start("naps", "1h", run_id="sleep"), start("quick", run_id="done"), start("fails_at_first", run_id="failed")
    start(workflow(name="divides")(lambda ctx: 1 / 0), run_id="own error")
    start(workflow(name="updated")(lambda ctx: ctx.on_update("guests")), run_id="update")
    durable.drain()
    offers = {run.pk: admin_client.get(page_of(run.pk)).context["run_buttons"] for run in Run.objects.all()}
    assert {pk: [button["name"] for button in each.likely] for pk, each in offers.items()} == {
        "signal": ["signal"],
        "approval": ["approve", "reject"],
        "sleep": ["wake"],
        "update": ["update"],
        "failed": ["retry", "dismiss"],
        "own error": ["rewind", "retry"],
        "done": [],
    }
    assert [button["name"] for button in offers["signal"].others] == ["rewind", "update", "mint", "cancel"]
    assert text_of(admin_client.get(page_of("signal"))).count("Waits for signal “paid”") == 1


@pytest.mark.django_db(transaction=True)
def test_a_run_that_the_guard_blocked_shows_the_line_and_the_remedy(admin_client):
    start(workflow(name="counts")(lambda ctx: Order.objects.count()), run_id="query")

    @workflow
    def stamps(ctx):
        return time.time() + 1

    start(stamps, run_id="clock")
    tick()
    for run_id, line, remedy in [
        ("query", "Order.objects.count()", "ctx.step()"),
        ("clock", "time() + 1", "ctx.now()"),
    ]:
        banner = text_of(admin_client.get(page_of(run_id))).partition("Timeline")[0]
        assert line in banner and remedy in banner and "test_run_page.py:" in banner


@pytest.mark.parametrize("stored", ["plain", "encrypted", "in the storage"])
def test_a_value_that_is_cut_links_to_the_whole(durable, admin_client, settings, tmp_path, stored):
    if stored != "plain":
        configure(settings, ENCRYPTION_KEYS=[OLD_KEY])
    if stored == "in the storage":
        settings.STORAGES = storages_in(tmp_path)
        configure(settings, STORAGE="values")
    value = "é" + "x" * 300_000 + "<end>"

    @workflow
    def repeats_it(ctx, given):
        ctx.set_event("e", given)
        return ctx.step(str, given)

    run = start(repeats_it, value, run_id="r").wait()
    api.rewind("r", "str"), run.wait()
    page = admin_client.get(page_of("r"))
    # The input, the event, and the result of the step and of the run, both now and before the rewind.
    assert whole_values(admin_client, page) == [f'"{value}"'] * 6 and len(page.text) < 150_000
    assert ("bytes, in the storage" in page.text) == (stored == "in the storage")
    assert ("Stored encrypted" in page.text) == (stored == "encrypted")
    if stored == "encrypted":
        configure(settings, ENCRYPTION_KEYS=[NEW_KEY])
        for path in (page_of("r"), f"{ADMIN}/run/r/value/?of=result"):
            assert 'not in DURABLE["ENCRYPTION_KEYS"]' in text_of(admin_client.get(path))


def test_a_values_page_shows_only_that_runs_values_and_only_to_viewers(durable, admin_client, client, staff):
    start(workflow(name="hooked")(lambda ctx: ctx.step(str, ctx.webhook().url)), run_id="r").wait()
    start("quick", run_id="other").wait()
    hook, echoed = Checkpoint.objects.filter(run="r").values_list("pk", flat=True)
    assert "[secret]" in admin_client.get(f"{ADMIN}/run/r/value/?of=checkpoint&id={echoed}").text
    for query in (f"r/value/?of=checkpoint&id={hook}", f"other/value/?of=checkpoint&id={echoed}", "r/value/?of=x"):
        assert admin_client.get(f"{ADMIN}/run/{query}").status_code == 404
    assert admin_client.get(f"{ADMIN}/run/r/value/?of=event&id={10**30}").status_code == 404
    client.force_login(staff("nobody"))
    assert client.get(f"{ADMIN}/run/r/value/?of=result").status_code == 403


def test_a_collecting_map_says_how_many_failed(durable, admin_client):
    child = workflow(name="child")(lambda ctx, number: 6 // number)
    start(workflow(name="all")(lambda ctx: len(ctx.map(child, [0, 0, 1], return_exceptions=True))), run_id="r").wait()
    assert text_of(admin_client.get(page_of("r"))).count("3 of 3 2 failed") == 2


def test_labels_a_deadline_a_pause_progress_and_the_audit_trail_have_their_place(durable, admin_client):
    @step(retries=1, backoff="1h")
    def imports():
        current_step().save_progress({"row": 41})
        raise ConnectionError

    start(workflow(name="importer")(lambda ctx: ctx.step(imports)), run_id="r", labels={"shop": 7}, deadline="2d")
    durable.drain()
    api.rewind("r", 1, by="ann", reason="a typo"), durable.drain()
    api.pause("importer", by="bob", reason="maintenance")
    page = text_of(admin_client.get(page_of("r")))
    listing = text_of(admin_client.get(f"{ADMIN}/run/"))
    assert all(each in page for each in ("shop=7", "Deadline", "maintenance", '"row": 41', "by ann", "Reason: a typo"))
    assert all(each in listing for each in ("shop=7", "deadline", "maintenance"))


@pytest.mark.parametrize("keys", [[], [OLD_KEY]])
def test_search_finds_a_subject_as_it_is_shown_and_an_errors_text(durable, admin_client, admin_user, settings, keys):
    configure(settings, ENCRYPTION_KEYS=keys)
    hook = api.mint_webhook("t")

    def fail(url):
        raise ConnectionError(f"Acme answered 402 to {url}")

    order = Order.objects.create(customer=admin_user, item="Desk lamp", amount=1)
    start("quick", run_id="a", subject=order)
    start(workflow(name="calls")(lambda ctx, url: ctx.step(fail, url)), hook.url, run_id="b")
    durable.drain()
    assert listed(admin_client, q=str(order)) == listed(admin_client, q=f"Order {order.pk} (Desk lamp)") == {"a"}
    assert listed(admin_client, q="acme answered 402") == {"b"}
    assert listed(admin_client, q=hook.token[:12]) == set()


def test_a_webhook_is_found_by_its_url(durable, admin_client):
    hook = api.mint_webhook("t")
    api.mint_webhook("other")
    for term in (hook.url, f" {hook.url}/?x=1", hook.token):
        assert list(admin_client.get(f"{ADMIN}/webhook/", {"q": term}).context["cl"].result_list) == [hook]


def test_a_rewind_among_branches_says_why_an_earlier_position_goes_too(durable, admin_client):
    def quick_branch(ctx):
        ctx.step(str, 1)

    start(
        workflow(name="both")(lambda ctx: ctx.parallel([partial(ctx.sleep, "1h"), partial(quick_branch, ctx)])),
        run_id="r",
    )
    durable.drain(), durable.advance("1h")
    text = text_of(admin_client.get(page_of("r", "rewind"), {"to": 2}))
    assert "from position 2. Calls in other branches that ended after" in text and "first is at position 1" in text


def test_no_page_of_a_row_says_none(durable, admin_client):
    api.signal("t", 1)
    BufferedSignal.objects.update(expires_at=None)
    text = text_of(admin_client.get(f"{ADMIN}/bufferedsignal/{BufferedSignal.objects.get().pk}/change/"))
    assert "Expires: Never" in text and "None" not in text
