"""With DURABLE["STORAGE"], large values are files, which last as long as a row refers to them."""

import tracemalloc
from contextlib import suppress

import pytest
from django.core.management import call_command
from django.db import connection, transaction

import django_durable as api
from django_durable import PayloadError, bounds, db, get_run, signal, start, step, workflow
from django_durable.db import encryption, files
from django_durable.db.files import StorageError
from django_durable.features.broadcasts import store as broadcast_store
from django_durable.features.encryption import cleanup, reencryption, statements
from django_durable.features.encryption.models import FileFolder
from django_durable.models import Broadcast, Run, Subscriber
from tests.app.models import Mark
from tests.helpers.admin import page_of, text_of
from tests.helpers.markers import LARGE, NEW_KEY, OLD_KEY, cells, configure, files_in, put_word_through_every_feature
from tests.helpers.processes import eventually, open_transaction

SIZE = 3 * 2**20


def referenced(folder):
    """Return the files to which a row refers."""
    found = {text for column, text in cells() if text.startswith(files.PREFIX) and "durable_files" not in column}
    return sorted(folder / each.removeprefix(files.PREFIX) for each in found)


def test_files_last_exactly_as_long_as_their_rows(durable, settings, staff, folder, run_it):
    marked = put_word_through_every_feature(durable, settings, staff)
    assert max(len(text) for _, text in cells()) < bounds.INLINE_VALUE_BYTES
    durable.advance("2m"), durable.drain()
    assert files_in(folder) == referenced(folder) != []
    marked.finish()
    durable.advance("1h")
    run_it("prune --older-than 1m --signals")
    assert files_in(folder) == referenced(folder) == []


@pytest.mark.django_db(transaction=True)
def test_forget_deletes_a_runs_files_when_it_commits(folder):
    subject = Mark.objects.create()
    start("relays", LARGE, run_id="forgotten", subject=subject), signal("forgotten", LARGE)
    start("relays", LARGE, run_id="kept")
    api.tick()
    with transaction.atomic():
        api.forget(subject)
        transaction.set_rollback(True)
    assert get_run("forgotten").result == [LARGE, LARGE]
    api.forget(subject)
    assert files_in(folder) == referenced(folder) and len(files_in(folder)) == 2


def test_a_restart_and_continue_as_new_leave_no_file(durable, folder):
    @workflow
    def shrinks(ctx, text):
        ctx.step(str, text)
        return ctx.continue_as_new("") if text else LARGE

    start(shrinks, LARGE, run_id="run"), durable.advance("2m"), durable.drain()
    assert len(files_in(folder)) == 1
    start(shrinks, "", run_id="run", restart=True, delay="1h"), durable.advance("2m"), durable.drain()
    assert files_in(folder) == []


def test_a_file_that_two_rows_share_stays_until_both_are_gone(durable, folder):
    @workflow
    def listens(ctx):
        news = ctx.subscribe("news")
        ctx.wait_for_signal("go")
        return len(news.wait())

    run = start(listens)
    durable.drain(), api.broadcast("news", LARGE), durable.drain()
    Broadcast.objects.all().delete()
    cleanup.delete_unused()
    signal("go")
    assert run.wait().result == len(LARGE)


@pytest.mark.django_db(transaction=True)
def test_a_file_stays_while_a_copy_of_its_reference_has_not_committed(postgres_only, settings, keys, folder):
    @workflow
    def subscribes(ctx):
        return len(ctx.subscribe("news").wait())

    run = start(subscribes)
    api.tick(), api.broadcast("news", LARGE)
    broadcast_store._log_all("news")
    configure(settings, ENCRYPTION_KEYS=[NEW_KEY, OLD_KEY])
    subscriber = Subscriber.objects.get()
    with open_transaction(lambda: broadcast_store._copy([subscriber.token], Broadcast.objects.get().pk, routed=False)):
        list(reencryption.reencrypt(encryption.writing_key()))
        cleanup.delete_unused()
    api.tick()
    assert get_run(run.pk).result == len(LARGE)


def test_the_limit_is_raised_only_with_a_storage(durable, settings, folder, monkeypatch, admin_client):
    run = start("makes_text", SIZE).wait()
    assert run.result == SIZE
    assert "3,145,730 bytes, in the storage" in text_of(admin_client.get(page_of(run.pk)))
    monkeypatch.setattr(bounds, "STORED_VALUE_BYTES", SIZE)
    with pytest.raises(PayloadError, match="over 3 MiB"):
        signal("token", "x" * SIZE)
    configure(settings, STORAGE=None)
    with pytest.raises(PayloadError, match=r'over 2 MiB .* set DURABLE\["STORAGE"\]'):
        signal("token", "x" * SIZE)


def test_memory_is_proportional_to_the_value(durable, keys, folder):
    size = 16 * 2**20
    start("makes_text", 1).wait()
    tracemalloc.start()
    try:
        assert start("makes_text", size).wait().result == size
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 7 * size


@pytest.mark.parametrize("atomic", [False, True])
def test_a_storage_that_is_down_uses_no_attempt(durable, folder, atomic):
    @step(atomic=atomic)
    def reports():
        return LARGE

    @workflow
    def reporting(ctx):
        with suppress(Exception):
            report = ctx.step(reports)
            ctx.sleep("1h")
            return report

    run = start(reporting)
    # The storage is down when the result is to be written, and then when it is to be read.
    for attempts in [], [1]:
        (folder / "down").touch()
        durable.advance("70m")
        assert run.wait().status == "blocked" and "The storage is down." in run.error
        assert list(run.checkpoints.filter(kind="step").values_list("attempts", flat=True)) == attempts
        (folder / "down").unlink()
        durable.advance("2m")
    assert run.wait().result == LARGE


def test_a_caller_is_told_that_the_storage_is_down(durable, folder):
    (folder / "down").touch()
    with pytest.raises(StorageError, match="The storage 'values' could not write"):
        start("relays", LARGE)
    assert not Run.objects.exists()


@pytest.mark.parametrize("harm", ["damaged", "FileNotFoundError", "is not set"])
def test_a_file_that_cannot_be_read_blocks_its_run_until_it_can(durable, settings, folder, harm):
    run = start("relays", LARGE)
    (file,) = files_in(folder)
    intact = file.read_bytes()
    file.write_bytes(intact[:-1]) if harm == "damaged" else file.unlink()
    configure(settings, STORAGE=None if harm == "is not set" else "values")
    durable.advance("1m")
    assert run.wait().status == "blocked" and harm in run.error
    file.write_bytes(intact)
    configure(settings, STORAGE="values")
    signal(run.pk), durable.advance("5m")
    assert run.wait().result == [LARGE, None]


@pytest.mark.django_db(transaction=True)
def test_a_worker_waits_for_the_storage_and_a_kill_leaves_no_file_for_good(settings, keys, folder, gate, worker):
    options = {
        "durable": {"ENCRYPTION_KEYS": settings.DURABLE["ENCRYPTION_KEYS"], "STORAGE": "values", "LEASE": "1s"},
        "settings": {"STORAGES": settings.STORAGES},
    }
    (folder / "down").touch()
    (folder / "holds").write_text(gate.path)
    first = worker(**options)
    run = start("makes_text", SIZE)
    eventually(lambda: (folder / "threads").exists() and len((folder / "threads").read_text().split()) > 2)
    (folder / "down").unlink()
    gate.reached()
    # The worker is in the middle of its write, and goes on with other runs.
    assert start("quick").wait("30s").status == "completed"
    assert Mark.objects.filter(key="made").count() == 1
    first.kill()
    (stray,) = files_in(folder)
    assert referenced(folder) == []

    gate.open()
    second = worker(**options)
    assert run.wait("30s").result == SIZE
    # A worker also reads each kind of large value.
    start("relays", LARGE, run_id="early", delay="0.2s"), signal("early", LARGE)
    assert get_run("early").wait("30s").result == [LARGE, LARGE]
    second.kill()
    cleanup.delete_unused()
    assert files_in(folder) == sorted([stray, *referenced(folder)])
    assert not {"durable-writer", "durable-claimer"} & set((folder / "threads").read_text().split())

    # An hour passes for the stray file, and for the cleanup.
    written_at, rest = stray.name.split("-", 1)
    stray.rename(stray.with_name(f"{int(written_at) - files.STRAY_AGE}-{rest}"))
    FileFolder.objects.update(cleaned_at=None, listed_at=None)
    worker(**options)
    eventually(lambda: files_in(folder) == referenced(folder))


@pytest.mark.django_db(transaction=True)
def test_the_cleanup_spares_an_open_transactions_file_and_other_peoples(postgres_only, settings, folder):
    configure(settings, LEASE="1s")
    files.folder()
    others = [folder / files.folder() / "notes.txt", folder / "durable" / "0f" / f"1-{'0' * 24}-1-readable"]
    for each in others:
        each.parent.mkdir(parents=True)
        each.touch()
    with open_transaction(lambda: start("relays", LARGE, run_id="slow")):
        with pytest.raises(Exception, match="lock timeout"):
            cleanup.list_strays(db.now() + 2 * files.STRAY_AGE)
        cleanup.delete_unused()
    cleanup.list_strays(db.now() + 2 * files.STRAY_AGE)
    cleanup.delete_unused()
    assert get_run("slow").input == LARGE
    assert all(each.exists() for each in others)


def test_a_rolled_back_start_leaves_no_file_for_good(durable, folder):
    # The migration names the folder, but an earlier test's flush may have deleted that row.
    files.folder()
    with transaction.atomic():
        start("relays", LARGE)
        transaction.set_rollback(True)
    durable.advance("30m")
    assert len(files_in(folder)) == 1
    durable.advance("2h"), durable.drain()
    assert files_in(folder) == []


@pytest.mark.django_db(transaction=True)
def test_migrate_indexes_the_references_so_that_the_cleanup_reads_no_table(folder):
    call_command("migrate", verbosity=0)
    sql = statements.listed_files.text[connection.vendor]
    names = [f"{table}_{column}_partial" for table, column in statements.file_columns()]
    with transaction.atomic(), connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.execute("SET LOCAL enable_seqscan = off")
        explain = "EXPLAIN" if connection.vendor == "postgresql" else "EXPLAIN QUERY PLAN"
        cursor.execute(f"{explain} {sql}", {"after": "", "limit": 1})
        plan = str(cursor.fetchall())
        for name in names:
            cursor.execute(f"DROP INDEX {name}")
    assert [name for name in names if name not in plan] == []
