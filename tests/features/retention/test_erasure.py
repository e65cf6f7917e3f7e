"""`forget()` leaves nothing about its subject, and takes nothing else."""

import pytest
from django.contrib.admin.models import CHANGE, LogEntry
from django.db import connection

from django_durable import (
    ConfigError,
    bounds,
    broadcast,
    cancel,
    forget,
    mint_webhook,
    rewind,
    schedule,
    signal,
    signal_with_start,
    start,
    tick,
    workflow,
)
from django_durable.db import now as clock_now
from django_durable.features.retention import pruning
from django_durable.models import AuditEntry, Broadcast, BufferedSignal, Run, Schedule, SignalReceipt, Webhook
from django_durable.runs.past_tokens import PastToken
from django_durable.runs.subject_model import SubjectLink
from tests.app.models import Mark
from tests.helpers import markers
from tests.helpers.admin import listed, page_of
from tests.helpers.markers import WORD, places_with
from tests.helpers.processes import eventually, in_thread, open_transaction
from tests.helpers.providers import post
from tests.helpers.tenants import as_tenant


@pytest.fixture
def ann(db):
    return Mark.objects.create(key="ann")


@pytest.fixture
def bob(db):
    return Mark.objects.create(key="bob")


@pytest.fixture
def reads():
    @workflow
    def reads(ctx, token="t"):
        return ctx.wait_for_signal(token)

    return reads


@pytest.mark.parametrize("is_finished", [False, True])
def test_the_word_is_nowhere_afterwards(
    durable, settings, staff, tmp_path, django_capture_on_commit_callbacks, is_finished
):
    settings.STORAGES = markers.storages_in(tmp_path)
    markers.configure(settings, STORAGE="values")
    marked = markers.put_word_through_every_feature(durable, settings, staff)
    if is_finished:
        marked.finish()
    hook = mint_webhook(f"hook-{WORD}", subject=marked.subject)
    post(hook.url, f'"{WORD}"')
    signal(f"token-{WORD}", WORD, idempotency_key=WORD, subject=marked.subject)
    start("quick", run_id=WORD, labels={"name": WORD}, subject=[Mark.objects.create(), marked.subject])
    assert "storage" in places_with(WORD, tmp_path)
    with django_capture_on_commit_callbacks(execute=True):
        forget(marked.subject, by="sam", reason="Asked to.")
    assert places_with(WORD, tmp_path) == set()
    (entry,) = AuditEntry.objects.all()
    assert (entry.action, entry.username, entry.reason, entry.run_id, entry.about) == (
        *("forget", "sam", "Asked to."),
        *(None, None),
    )


def test_a_run_is_found_and_forgotten_by_any_of_its_subjects(durable, reads, ann, bob, admin_client):
    run = reads.using(subject=[ann, bob, ann]).start()
    other = start(reads, "u", subject=ann)
    schedule("both", reads, "v", every="1d", subject=(ann, bob))
    durable.advance("1d")
    scheduled = Run.objects.get(pk__startswith="both@")
    assert (run.subject, run.subjects, scheduled.subjects, other.subjects) == (ann, [ann, bob], [ann, bob], [ann])
    assert set(Run.objects.for_subject(bob)) == {run, scheduled}
    assert listed(admin_client, q=f"Mark {bob.pk}") == {run.id, scheduled.id}
    assert "ann, bob" in admin_client.get(page_of(run.id)).text
    assert forget(bob) == 2
    assert (list(Run.objects.all()), Schedule.objects.count(), SubjectLink.objects.count()) == ([other], 0, 0)


def test_bad_subjects_start_nothing(durable, reads, ann):
    with pytest.raises(ConfigError, match="must be a model instance"):
        start(reads, subject=[ann, "bob"])
    with pytest.raises(ConfigError, match="over 100 subjects"):
        signal("t", subject=[ann] * (bounds.SUBJECTS + 1))
    assert start(reads, subject=[]).subjects == []


@pytest.mark.parametrize("how", ["continued", "rewound", "restarted", "pruned"])
def test_every_descendant_that_a_run_ever_had_goes(durable, reads, ann, bob, run_it, how):
    @workflow
    def middle(ctx):
        ctx.start_child(reads, ctx.run_id)

    @workflow
    def top(ctx, has_child):
        if has_child:
            ctx.start_child(middle).wait()
        if has_child and how == "continued":
            ctx.continue_as_new(False)

    start(top, True, run_id="top", subject=[bob, ann]).wait()
    if how == "rewound":
        rewind("top", 1)
    if how == "restarted":
        start(top, False, run_id="top", restart=True)
    durable.advance("1h")
    if how == "pruned":
        run_it("prune --older-than 1m")
    assert Run.objects.filter(workflow="reads").exists()
    forget(ann)
    assert list(Run.objects.values_list("pk", flat=True)) == (["top"] if how == "restarted" else [])


def test_only_the_tokens_that_no_other_run_used_are_emptied(durable, ann, bob):
    @workflow
    def reads_each(ctx, tokens):
        for token in tokens:
            ctx.wait_for_signal(token)

    tokens = ["own", "used before", "awaited now", "bob's"]
    signal("used before", idempotency_key="first")
    start(reads_each, ["used before"]).wait()
    for token in tokens:
        signal(token, idempotency_key="read")
    start(reads_each, tokens, subject=ann).wait()
    start(reads_each, ["awaited now"])
    durable.drain()
    signal("own", idempotency_key="spare")
    signal("used before")
    signal("bob's", subject=bob)
    forget(ann)
    assert set(BufferedSignal.objects.values_list("token", flat=True)) == {"used before", "bob's"}
    assert set(SignalReceipt.objects.values_list("token", flat=True)) == {"used before", "awaited now"}


@pytest.mark.parametrize("was_rewound", [False, True])
def test_a_token_stays_if_another_run_waited_on_it_among_others(durable, ann, was_rewound):
    @workflow
    def either(ctx, tokens):
        ctx.wait_for_any({each: each for each in tokens})

    signal("other")
    other = start(either, ["shared", "other"]).wait()
    if was_rewound:
        rewind(other.id, 1)
        cancel(other.id)
    signal("shared")
    start(either, ["shared"], subject=ann).wait()
    signal("shared", "for the next run")
    forget(ann)
    assert BufferedSignal.objects.filter(token="shared").count() == 1


def test_tokens_from_before_a_continue_as_new_count(durable, ann, run_it):
    @workflow
    def moves_on(ctx, tokens):
        if tokens:
            ctx.wait_for_signal(tokens[0])
            ctx.continue_as_new(tokens[1:])

    for token in ("shared", "own", "own", "shared"):
        signal(token)
    signal("key only", idempotency_key="read")
    start(moves_on, ["shared"]).wait()
    start(moves_on, ["own", "key only", "own", "shared"], subject=ann).wait()
    signal("own", "late")
    signal("shared", "for the next run")
    forget(ann)
    assert [each.token for each in BufferedSignal.objects.all()] == ["shared"]
    assert not SignalReceipt.objects.exists()
    signal("idle")
    run = start(moves_on, ["idle"])
    durable.advance("2d")
    run_it("prune --older-than 3d --signals")
    assert PastToken.objects.filter(run=run.id).exists()
    Run.unscoped.update(ended_at=clock_now())
    run_it("prune --older-than 1d --signals")
    assert (Run.objects.count(), PastToken.objects.count()) == (2, 0)


@pytest.mark.parametrize("is_routed", [False, True])
def test_a_subscriber_gets_the_other_broadcasts(durable, ann, bob, is_routed):
    @workflow
    def listener(ctx):
        news = ctx.subscribe("news")
        ctx.sleep("1h")
        return [news.wait(), news.wait()]

    run = start(listener)
    durable.drain()
    broadcast("news", "bob", subject=bob)
    broadcast("news", "ann", idempotency_key="ann", subject=ann)
    if is_routed:
        durable.drain()
    forget(ann)
    assert places_with("ann") == set()
    broadcast("news", "later")
    durable.advance("1h")
    assert run.wait().result == ["bob", "later"]
    assert Broadcast.objects.count() == 2


def test_a_signal_with_a_subject_is_delivered_at_once(durable, reads, ann):
    run = start(reads)
    durable.drain()
    assert signal("t", "hello", idempotency_key=WORD, subject=ann).delivered
    forget(ann)
    assert (run.wait().result, places_with(WORD)) == ("hello", set())


@pytest.mark.django_db(transaction=True)
def test_a_child_that_is_cut_off_while_forget_waits_goes_too(postgres_only, reads):
    @workflow
    def parent(ctx):
        ctx.start_child(reads, WORD)

    ann = Mark.objects.create()
    start(parent, run_id="parent", subject=ann)
    tick()
    with open_transaction(lambda: pruning.delete_unlocked(Run.unscoped.all(), ["parent"])):
        forgetting = in_thread(forget, ann)
        eventually(is_anyone_waiting_for_a_lock)
    assert (forgetting.result(), places_with(WORD)) == (1, set())


def is_anyone_waiting_for_a_lock():
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'")
        return cursor.fetchone()


def test_a_signal_that_would_restart_a_run_goes_by_any_subject(durable, reads, ann, bob):
    start(reads, "other", run_id="r")
    signal_with_start(reads, WORD, run_id="r", token="t", restart=True, subject=[bob, ann])
    forget(ann)
    assert places_with(WORD) == set()
    assert Run.objects.count() == 1


def test_a_tenant_forgets_only_its_own_messages(durable, tenants, ann):
    for tenant in "ab":
        with as_tenant(tenant):
            signal("t", subject=ann)
            broadcast("news", subject=ann)
            mint_webhook("t", subject=ann)
    durable.drain()
    with as_tenant("a"):
        forget(ann)
    with as_tenant("b"):
        for model in (BufferedSignal, Broadcast, Webhook):
            assert model.objects.count() == model.objects.all_tenants().count() == 1
    assert SubjectLink.objects.count() == 3


@pytest.mark.parametrize("keep", [None, "1h"])
def test_a_link_goes_once_its_signal_is_gone(durable, reads, ann, run_it, settings, keep):
    settings.DURABLE = {**settings.DURABLE, "KEEP": keep}
    signal("t", subject=ann)
    signal("unread", subject=ann)
    start(reads).wait()
    durable.advance("2h") if keep else run_it("prune --older-than 1d")
    assert [each.token for each in SubjectLink.objects.all()] == ["unread"]


def test_what_an_earlier_release_wrote_in_the_admins_log_is_blanked(durable, reads, ann, admin_user):
    runs = [start(reads, run_id="ann-1", subject=ann), start(reads, run_id="other")]
    LogEntry.objects.log_actions(admin_user.pk, runs, CHANGE, "Sent a signal.")
    forget(ann)
    entries = LogEntry.objects.order_by("pk").values_list("object_id", "object_repr", "change_message")
    assert list(entries) == [(None, "(forgotten)", ""), ("other", "other", "Sent a signal.")]
