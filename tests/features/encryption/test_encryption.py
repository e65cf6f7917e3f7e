"""With keys set, no stored value is readable, and one that cannot be decrypted holds up only its own run."""

import re
import threading

import pytest
from django.apps import apps
from django.core.exceptions import FieldError
from django.core.management import call_command
from django.db import connection
from hypothesis import example, given
from hypothesis import strategies as st

import django_durable as api
from django_durable import ConfigError, conf, get_run, pause, signal, start, workflow
from django_durable.db import columns, statement_values
from django_durable.db.dialects import Statement
from django_durable.db.encryption import UnreadableValueError
from django_durable.db.fields import EncryptedField, encrypted_fields, raw_text
from django_durable.features.repairs import bulk
from django_durable.features.webhooks.models import hash_of
from django_durable.models import Approval, BufferedSignal, Checkpoint, Run, Schedule, Webhook
from tests.app.models import Mark
from tests.helpers.admin import ADMIN, OVERVIEW, listed, page_of, text_of
from tests.helpers.markers import NEW_KEY, OLD_KEY, WORD, cells, configure, places_with, put_word_through_every_feature
from tests.helpers.processes import PATIENCE, eventually, in_thread
from tests.helpers.providers import post

MISSING = 'which is not in DURABLE["ENCRYPTION_KEYS"]'
# The columns of unlimited length that are not encrypted. None may hold users' data.
READABLE = {
    "durable_approvals": "form user_id",
    "durable_audit": "former_subjects",
    "durable_checkpoints": "name path stamp",
    "durable_chunks": "path",
    "durable_progress": "name path",
    "durable_runs": "labels_json mended patches",
    "durable_schedules": "cron",
    "durable_set_aside": "name path stamp",
    "durable_timetable": "other_subjects",
    "durable_turns": "call",
    "durable_votes": "user_id",
    "durable_workers": "host queues running workflows",
}


def test_every_column_of_unlimited_length_is_encrypted_or_known_to_hold_no_users_data():
    found = {}
    for model in apps.get_app_config("django_durable").get_models():
        texts = [each for each in model._meta.concrete_fields if each.get_internal_type() == "TextField"]
        names = sorted(each.column for each in texts if not isinstance(each, EncryptedField))
        if names:
            found[model._meta.db_table] = " ".join(names)
    assert found == READABLE


def test_without_keys_the_word_reaches_every_encrypted_column(durable, settings, staff, folder):
    configure(settings, STORAGE=None)
    put_word_through_every_feature(durable, settings, staff)
    encrypted = {f"{each.model._meta.db_table}.{each.column}" for each in encrypted_fields()}
    # A form's data needs a form, a schedule's error is ours, and a webhook's secret has its own test.
    others = {"durable_approvals.data", "durable_votes.data", "durable_timetable.error", "durable_webhooks.token"}
    # A pause is about no subject, so `forget()` would leave it.
    pause(queue="unused", reason=WORD)
    assert places_with(WORD) == encrypted - others, "Put the word through the new feature."


@pytest.mark.parametrize("storage", [None, "values"])
def test_with_keys_the_word_is_nowhere(durable, settings, staff, keys, folder, storage):
    configure(settings, STORAGE=storage)
    marked = put_word_through_every_feature(durable, settings, staff)
    assert places_with(WORD, folder) == set()
    assert places_with(Webhook.objects.get().token, folder) == set()
    marked.finish()
    assert places_with(WORD, folder) == set()


@pytest.mark.parametrize("format", ["json", "xml"])
def test_a_dump_has_the_ciphertext_and_needs_no_key(durable, settings, staff, keys, folder, tmp_path, format):
    marked = put_word_through_every_feature(durable, settings, staff)
    secret = Webhook.objects.get().token
    before = sorted(cell for cell in cells() if cell[1].startswith(columns.PREFIX))
    dump = tmp_path / f"dump.{format}"
    # Django's XML serializer uses each value, so it needs the key.
    for dumping_keys in [[OLD_KEY]] if format == "xml" else [[OLD_KEY], []]:
        configure(settings, ENCRYPTION_KEYS=dumping_keys)
        call_command("dumpdata", "django_durable", format=format, output=dump, verbosity=0)
        assert WORD not in dump.read_text() and secret not in dump.read_text()
        call_command("loaddata", dump, verbosity=0)
        assert sorted(cell for cell in cells() if cell[1].startswith(columns.PREFIX)) == before
    configure(settings, ENCRYPTION_KEYS=[OLD_KEY])
    marked.finish()


LOOKALIKES = st.sampled_from(["", "$durable:", "$durable:aes:", "$durable:file:", "$durable:text:"])


@pytest.mark.parametrize("secrets", [[], [OLD_KEY]])
def test_any_text_comes_back_as_it_went_in(settings, secrets):
    configure(settings, ENCRYPTION_KEYS=secrets)

    @given(LOOKALIKES, LOOKALIKES, st.text())
    @example("", "", "null")
    def check(first, second, rest):
        text = first + second + rest
        assert columns.from_column(columns.to_column(text)) == text

    check()


def test_any_change_to_a_ciphertext_is_noticed(keys):
    raw = columns.to_column('"a value!"')
    for index in range(len(columns.PREFIX), len(raw.rstrip("=")) - 1):
        for changed in raw[:index], raw[:index] + ("B" if raw[index] == "A" else "A") + raw[index + 1 :]:
            with pytest.raises(UnreadableValueError):
                columns.from_column(changed)


@pytest.mark.parametrize("secrets", [[], [OLD_KEY]])
def test_a_users_copy_of_a_ciphertext_stays_text(durable, settings, admin_user, secrets):
    configure(settings, ENCRYPTION_KEYS=[OLD_KEY])
    copied = columns.to_column("a secret")
    configure(settings, ENCRYPTION_KEYS=secrets)

    @workflow
    def asks(ctx, text):
        return [ctx.run_id, ctx.step(str, text), ctx.request_approval(text).wait().comment]

    start(asks, copied, run_id=copied), durable.drain()
    api.decide(Approval.objects.get().pk, admin_user, approved=True, comment=copied), durable.drain()
    assert get_run(copied).result == [copied] * 3
    assert Approval.objects.values_list("title", "comment").get() == (copied, copied)


@pytest.mark.parametrize("bad", ["a key of more than 32 characters, but in no list", ["short"], [None], [b"k" * 40]])
def test_a_bad_key_is_refused_and_not_repeated(settings, bad):
    configure(settings, ENCRYPTION_KEYS=bad)
    with pytest.raises(ConfigError, match="ENCRYPTION_KEYS") as refused:
        conf.get()
    assert "short" not in str(refused.value) and "no list" not in str(refused.value)


@pytest.mark.parametrize("others", [[], [NEW_KEY]])
def test_a_missing_key_blocks_runs_and_loses_nothing_and_pages_open(
    durable, settings, staff, keys, folder, admin_client, run_it, others
):
    marked = put_word_through_every_feature(durable, settings, staff)
    configure(settings, ENCRYPTION_KEYS=others)
    start("quick", run_id="unaffected")
    durable.drain()
    assert get_run("unaffected").status == "completed"
    run = get_run("marked").wait()
    assert run.status == "blocked" and MISSING in run.error
    with pytest.raises(UnreadableValueError, match="Put that key back"):
        _ = run.input
    with pytest.raises(UnreadableValueError):
        api.get_event("marked", "event")

    assert MISSING in text_of(admin_client.get(page_of("marked")))
    pages = [OVERVIEW, *(page_of(pk) for pk in Run.objects.values_list("pk", flat=True))]
    pages += [f"{ADMIN}/{name}/" for name in ("run", "bufferedsignal", "broadcast", "webhook", "schedule")]
    pages += [f"{ADMIN}/approval/?show=all", f"{ADMIN}/run/?attention=needed", page_of("marked", "rewind")]
    pages += [f"{ADMIN}/{model._meta.model_name}/{model.objects.get().pk}/change/" for model in (Approval, Webhook)]
    pages += [f"{ADMIN}/schedule/marked/change/", page_of("marked-failure", "retry")]
    assert [page for page in pages if admin_client.get(page, follow=True).status_code != 200] == []
    assert MISSING in run_it("show marked") and "marked" in run_it("list") and run_it("show marked --json")

    configure(settings, ENCRYPTION_KEYS=[*others, OLD_KEY])
    durable.advance("5m")
    marked.finish()


def test_a_run_that_lacks_its_key_can_be_seen_cancelled_and_forgotten(durable, settings, keys, admin_client):
    @workflow
    def waits_for_all(ctx, value):
        branches = [lambda: ctx.map("relays", [value]), lambda: ctx.request_approval(value).wait()]
        ctx.parallel([*branches, lambda: ctx.wait_for_signal("token"), lambda: ctx.on_update("name")])

    subject = Mark.objects.create()
    start(waits_for_all, WORD, run_id="run", subject=subject), durable.drain()
    configure(settings, ENCRYPTION_KEYS=[NEW_KEY])
    pages = [page_of("run", action) for action in (None, "signal", "update", "cancel", "rewind", "forget")]
    pages += [f"{ADMIN}/{name}/" for name in ("run", "signalwaiter", "approval")]
    pages.append(f"{ADMIN}/approval/{Approval.objects.get().pk}/change/")
    assert [page for page in pages if admin_client.get(page, follow=True).status_code != 200] == []
    assert api.cancel("run") and api.forget(subject) == 2


@pytest.mark.django_db(transaction=True)
def test_a_worker_blocks_only_the_runs_whose_values_it_cannot_read(settings, keys, worker):
    names = ["fine", "input", "signal"]
    for name in names:
        start("relays", name, run_id=name)
        signal(name, name)
    intact = Run.objects.values_list(raw_text("input"), flat=True).get(pk="input")
    Run.objects.filter(pk="input").update(input=columns.Raw(intact[:-6]))
    configure(settings, ENCRYPTION_KEYS=[NEW_KEY, OLD_KEY])
    BufferedSignal.objects.filter(token="signal").update(payload="signal")

    process = worker(durable={"ENCRYPTION_KEYS": [OLD_KEY]})
    runs = [get_run(name).wait("30s") for name in names]
    assert [run.status for run in runs] == ["completed", "blocked", "blocked"]
    assert "is damaged" in runs[1].error and MISSING in runs[2].error
    process.kill()

    Run.objects.filter(pk="input").update(input=columns.Raw(intact))
    assert api.retry("input") and api.retry("signal")
    eventually(lambda: api.tick() == 0)
    assert [get_run(name).result for name in names] == [[name, name] for name in names]


def test_a_schedule_or_a_restart_that_lacks_its_key_waits_for_it(durable, settings, keys):
    @workflow
    def restartable(ctx, value):
        return [value, ctx.wait_for_signal("one")]

    api.schedule("daily", "quick", "scheduled", every="1 day")
    configure(settings, ENCRYPTION_KEYS=[])
    api.signal_with_start(restartable, "first", run_id="one", token="one", payload=1, restart=True)
    configure(settings, ENCRYPTION_KEYS=[OLD_KEY])
    api.signal_with_start(restartable, "second", run_id="one", token="one", payload=2, restart=True)
    configure(settings, ENCRYPTION_KEYS=[])
    durable.advance("25h")
    assert MISSING in Schedule.objects.get().error
    assert [run.result for run in Run.objects.all()] == [["first", 1]]

    configure(settings, ENCRYPTION_KEYS=[OLD_KEY])
    durable.advance("2h")
    assert get_run("one").result == ["second", 2]
    assert [run.result for run in Run.objects.exclude(pk="one")] == ["scheduled"]


def test_a_workflow_never_gets_a_note_in_place_of_an_earlier_vote(durable, settings, staff):
    voters = [staff("ann"), staff("bob")]
    voter_pks = [each.pk for each in voters]

    @workflow
    def needs_two(ctx):
        return [vote.comment for vote in ctx.request_approval("Go?", users=voter_pks, quorum=2).wait().votes]

    run = start(needs_two)
    durable.drain()
    approval = Approval.objects.get()
    configure(settings, ENCRYPTION_KEYS=[OLD_KEY])
    api.decide(approval.pk, voters[0], approved=True, comment="first")
    configure(settings, ENCRYPTION_KEYS=[NEW_KEY])
    with pytest.raises(UnreadableValueError):
        api.decide(approval.pk, voters[1], approved=True, comment="second")
    configure(settings, ENCRYPTION_KEYS=[NEW_KEY, OLD_KEY])
    api.decide(approval.pk, voters[1], approved=True, comment="second")
    assert run.wait().result == ["first", "second"]


def test_searches_and_failure_groups_see_through_encryption(durable, settings, staff, keys, admin_client):
    put_word_through_every_feature(durable, settings, staff)

    @workflow
    def parent_of_failure(ctx):
        ctx.start_child("marked_child", f"{WORD} fails").wait()

    parent = start(parent_of_failure)
    durable.drain()
    assert f"ValueError: {WORD} fails" in text_of(admin_client.get(OVERVIEW))
    assert bulk.select(workflow="marked_child", error=f"{WORD} fails").filter(pk="marked-failure").exists()
    assert not bulk.select(error="durable:aes").exists()
    assert parent.children.get().pk in listed(admin_client, attention="needed")
    found = [Approval.objects.mentioning(word).count() for word in ("PAY", WORD, "to", "aes", "absent")]
    assert found == [1, 1, 1, 0, 0]
    assert listed(admin_client, q=api.mint_webhook("marked-end").url) == {"marked-listener"}


@pytest.mark.parametrize("search", [{"input": 1}, {"result__in": [1]}, {"error__contains": "Error"}, {"error": "x"}])
def test_a_query_that_could_find_nothing_is_refused(durable, keys, search):
    start("quick")
    with pytest.raises(FieldError, match="is encrypted"):
        Run.objects.filter(**search).count()
    assert Run.objects.filter(error="", result=None).count() == 1


def test_nothing_in_a_dump_works_as_a_webhooks_url(durable, keys):
    hook = api.mint_webhook("paid")
    stored = {text for column, text in cells() if column.startswith("durable_webhooks.")}
    assert hash_of(hook.token) in stored
    guesses = [each for text in stored for each in re.findall(r"[^/]+", text)]
    assert {post(hook.url.replace(hook.token, each)).status_code for each in guesses} == {404}
    assert post(hook.url).status_code == 202
    assert Webhook.objects.get(token=hook.token).url == hook.url


@pytest.mark.parametrize("way", ["reencrypt", "loaddata"])
def test_a_url_from_before_hashes_keeps_working(durable, settings, run_it, tmp_path, way):
    hook = api.mint_webhook("paid")
    Webhook.objects.update(token_hash=None)
    dump = tmp_path / "dump.json"
    call_command("dumpdata", "django_durable.Webhook", output=dump, verbosity=0)
    configure(settings, ENCRYPTION_KEYS=[OLD_KEY])
    assert post(hook.url).status_code == 202
    run_it("reencrypt") if way == "reencrypt" else call_command("loaddata", dump, verbosity=0)
    assert places_with(hook.token) == set()
    assert post(hook.url).status_code == 202
    assert api.revoke_webhook(hook.token)


def test_saving_a_row_keeps_a_value_that_cannot_be_read(durable, settings, keys):
    start("relays", WORD, run_id="run"), durable.drain()
    configure(settings, ENCRYPTION_KEYS=[NEW_KEY])
    for row in (*Run.objects.all(), *Checkpoint.objects.all()):
        row.save()
    configure(settings, ENCRYPTION_KEYS=[NEW_KEY, OLD_KEY])
    signal("run", 1), durable.drain()
    assert get_run("run").result == [WORD, 1]


def test_forget_reports_a_restart_signal_that_it_cannot_read(durable, settings, keys, caplog):
    start("quick", run_id="r")
    api.signal_with_start("quick", run_id="r", token="t", restart=True)
    configure(settings, ENCRYPTION_KEYS=[NEW_KEY])
    api.forget(Mark.objects.create())
    assert "A signal that restarts run 'r' stays" in caplog.text
    assert BufferedSignal.objects.count() == 1


def test_a_statement_decrypts_its_rows_when_two_threads_first_use_it_at_once(transactional_db, keys, monkeypatch):
    signal("token", WORD)
    statement = Statement(lambda sql: "SELECT payload FROM durable_buffered_signals")
    is_setting_up, may_go_on = threading.Event(), threading.Event()

    def slow_fields():
        if not is_setting_up.is_set():
            is_setting_up.set()
            assert may_go_on.wait(PATIENCE)
        return encrypted_fields()

    def let_the_slow_thread_finish(execute, *arguments):
        may_go_on.set()
        slow.result(PATIENCE)
        return execute(*arguments)

    monkeypatch.setattr(statement_values, "encrypted_fields", slow_fields)
    slow = in_thread(statement)
    assert is_setting_up.wait(PATIENCE)
    with connection.execute_wrapper(let_the_slow_thread_finish):
        rows = statement()
    assert rows == slow.result() == [(f'"{WORD}"',)]
