"""`run.audit` lists who did what to a run, by every way in."""

import getpass

import pytest
from django.contrib.admin.models import LogEntry
from django.db import transaction
from django.utils import timezone

from django_durable import (
    ConfigError,
    cancel,
    decide,
    dismiss,
    forget,
    get_run,
    pause,
    retry,
    rewind,
    start,
    tick,
    workflow,
)
from django_durable.features.children import cancelling
from django_durable.models import Approval, AuditEntry, Run
from tests.app.models import Mark
from tests.helpers.admin import ADMIN, MARKUP, hidden, page_of
from tests.helpers.queries import statements


def fail():
    raise ValueError


@pytest.fixture
def stuck():
    @workflow
    def stuck(ctx, fails):
        ctx.step(fail) if fails else ctx.wait_for_signal("t")

    return stuck


def trail(run_id):
    return [(each.action, each.username, each.via, each.reason) for each in get_run(run_id).audit]


ACTIONS = ["cancel", "retry", "rewind", "dismiss"]
WAYS_IN = {
    **dict.fromkeys(["code", "command", "admin", "admin's selection"], ACTIONS),
    "selection": ACTIONS[:3],
    "http": ACTIONS[:2],
}


@pytest.mark.parametrize(("via", "action"), [(via, action) for via, actions in WAYS_IN.items() for action in actions])
def test_each_way_in_leaves_one_entry(durable, stuck, admin_client, admin_user, run_it, action, via):
    start(stuck, action != "cancel", run_id="r")
    durable.drain()
    reason = "Asked to."
    to = " --to 1" if action == "rewind" else ""
    if via == "code":
        function = {"cancel": cancel, "retry": retry, "rewind": rewind, "dismiss": dismiss}[action]
        function("r", *([1] if to else []), by=admin_user, reason=reason)
    elif via in ("command", "selection"):
        run_it(f"{action} {'r' if via == 'command' else '--workflow stuck'}{to} --by admin --reason '{reason}'")
        via = "command"
    elif via == "http":
        admin_client.post(f"/durable/runs/r/{action}", {"reason": reason}, "application/json")
    elif via == "admin":
        form = {"to": "1", "audit_reason": reason}
        asked = admin_client.post(page_of("r", action), form)
        if asked.status_code == 200:
            admin_client.post(page_of("r", action), {**hidden(asked), **form})
    else:
        form = {"action": f"{action}_selected", "_selected_action": "r", "index": 0}
        admin_client.post(f"{ADMIN}/run/", {**form, **hidden(admin_client.post(f"{ADMIN}/run/", form)), "to": "1"})
        via = "admin"
        reason = ""
    assert trail("r") == [(action, "admin", via, reason)]
    assert abs(get_run("r").audit[0].at - timezone.now()).total_seconds() < 60
    assert not LogEntry.objects.exists()


def test_what_changes_nothing_or_rolls_back_leaves_none(durable, stuck):
    start(stuck, False, run_id="r")
    assert not retry("r")
    assert not dismiss("r")
    with transaction.atomic():
        cancel("r")
        transaction.set_rollback(True)
    assert trail("r") == []
    assert cancel("r")
    assert not cancel("r", by="ann")
    assert trail("r") == [("cancel", "", "code", "")]


def test_an_operators_starts_signals_and_updates_are_listed(durable, stuck, admin_client, run_it):
    for _ in range(2):
        run_it("start stuck false --run-id r")
    durable.drain()
    admin_client.post("/durable/runs/r/updates/note")
    admin_client.post("/durable/signals/t")
    expected = [("start", getpass.getuser(), "command"), ("update", "admin", "http"), ("signal", "admin", "http")]
    assert [each[:3] for each in trail("r")] == expected
    assert [each["action"] for each in run_it("show r --json")["audit"]] == ["start", "update", "signal"]
    assert "Audit trail:" in run_it("show r")


def test_each_vote_is_listed_with_its_way_in(durable, client, staff):
    voters = [staff(name) for name in ("ann", "bob", "cy")]

    @workflow
    def payout(ctx):
        ctx.request_approval("Pay?", users=[each.pk for each in voters], quorum=3).wait()

    start(payout, run_id="r")
    durable.drain()
    approval = Approval.objects.get()
    decide(approval.pk, voters[0], approved=True)
    for voter, url, button in ((voters[1], approval.url, "_approve"), (voters[2], approval.site_url, "_reject")):
        client.force_login(voter)
        client.post(url, {button: ""})
    assert trail("r") == [("approve", "ann", "code", ""), ("approve", "bob", "admin", ""), ("reject", "cy", "http", "")]


def test_the_pages_show_the_trail_as_text(durable, stuck, admin_client, client, staff):
    start(stuck, False, run_id="r")
    cancel("r", by=MARKUP, reason=MARKUP)
    pause("stuck", by="ann", reason="The provider is down.")
    for path in (page_of("r"), f"{ADMIN}/run/r/history/", f"{ADMIN}/auditentry/"):
        text = admin_client.get(path).text
        assert (text.count("&lt;script&gt;"), MARKUP in text) == (2, False)
    assert "The provider is down." in text
    client.force_login(staff("sam", "view_run"))
    assert client.get(f"{ADMIN}/auditentry/").status_code == 403


@pytest.mark.parametrize("given", [{"by": 7}, {"reason": None}, {"reason": "x" * 10_001}])
def test_a_bad_actor_changes_nothing(durable, stuck, given):
    run = start(stuck, False)
    with pytest.raises(ConfigError):
        cancel(run.id, **given)
    assert (get_run(run.id).status, AuditEntry.objects.count()) == ("pending", 0)


def test_a_restart_keeps_the_trail_until_the_old_subject_is_forgotten(durable, stuck):
    people = [Mark.objects.create(key=name) for name in ("ann", "bob", "cy")]
    for person in people:
        start(stuck, False, run_id="r", subject=person, restart=True)
        cancel("r", reason=person.key)
    assert [each.reason for each in get_run("r").audit] == ["ann", "bob", "cy"]
    assert forget(people[0]) == 0
    assert [each.reason for each in get_run("r").audit] == ["bob", "cy"]
    assert forget(people[2]) == 1
    assert [each.action for each in AuditEntry.objects.all()] == ["forget", "forget"]


@pytest.mark.parametrize("batch", [1000, 4])
def test_descendants_get_the_entry_of_their_parents_cancel(db, monkeypatch, django_capture_on_commit_callbacks, batch):
    monkeypatch.setattr(cancelling, "BATCH", batch)

    @workflow
    def branch(ctx, depth):
        if depth > 0:
            ctx.start_child(branch, depth - 1).wait()
        if depth == 0:
            ctx.sleep("1d")

    @workflow
    def tree(ctx):
        ctx.map(branch, [-1, 1, *[0] * 10])

    start(tree, run_id="r")
    tick()
    with statements() as queries, django_capture_on_commit_callbacks(execute=True):
        cancel("r", by="ann", reason="Asked to.")
    assert Run.objects.filter(status="cancelled").count() == 13
    for run in Run.objects.all():
        assert trail(run.id) == ([("cancel", "ann", "code", "Asked to.")] if run.status == "cancelled" else [])
    assert sum("durable_audit" in sql for sql, _params in queries) <= 5
