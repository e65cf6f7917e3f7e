"""What steps emit, and what readers are given."""

import asyncio
import threading
from datetime import timedelta
from functools import partial

import pytest
from asgiref.sync import async_to_sync
from django.db import OperationalError, connection, transaction

from django_durable import (
    ConfigError,
    RetryAfter,
    RunNotFoundError,
    aread_stream,
    bounds,
    cancel,
    current_step,
    forget,
    get_run,
    read_stream,
    retry,
    rewind,
    start,
    step,
    tick,
    workflow,
)
from django_durable.engine.execution import run_pass
from django_durable.engine.runner import Runner
from django_durable.features.retention import pruning
from django_durable.features.streams import statements as stream_statements
from django_durable.features.streams.models import ChunkBatch
from django_durable.models import Checkpoint, Run
from django_durable.runs import claims
from django_durable.worker.tick import InlineRunner, passes
from tests.app.models import Mark
from tests.helpers.processes import PATIENCE, eventually, in_thread, open_transaction
from tests.helpers.releases import upgrade_rows
from tests.helpers.shorthand import job

pytestmark = pytest.mark.django_db
committing = pytest.mark.django_db(transaction=True)


def say(*chunks):
    for chunk in chunks:
        current_step().emit(chunk)


def stream(run):
    return [each.data if each.kind == "data" else each.kind for each in read_stream(run.pk)]


def standing(run):
    """What a reader who obeys resets ends up with."""
    kept = []
    for chunk in read_stream(run.pk):
        kept = [*kept, chunk] if chunk.kind == "data" else [each for each in kept if each.step != chunk.step]
    return [each.data for each in kept]


def test_chunks_come_back_in_order_and_a_replay_adds_none(durable):
    values = ["<b>", {"z": 1, "a": [None]}, None, "\0😀", 1.5]
    run = job(lambda ctx: [ctx.step(say, *values), ctx.sleep("1h"), ctx.step(say, "again")])
    durable.advance("1h")
    chunks = read_stream(run.pk)
    assert [each.data for each in chunks] == [*values, "again"]
    assert {(each.name, each.kind) for each in chunks} == {("say", "data")}
    assert len({each.step for each in chunks[:-1]}) == 1 and chunks[0].step != chunks[-1].step
    for place, chunk in enumerate(chunks, 1):
        assert read_stream(run.pk, after=chunk.id) == chunks[place:]
    assert async_to_sync(aread_stream)(run.pk) == chunks


def test_a_chunk_is_copied_as_it_is_emitted_and_many_keep_their_order(durable):
    def count():
        value = [0]
        for value[0] in range(2500):
            say(value)

    run = job(lambda ctx: ctx.step(count))
    durable.drain()
    chunks = read_stream(run.pk)
    assert [each.data for each in chunks] == [[n] for n in range(2500)]
    assert read_stream(run.pk, after=chunks[999].id) == chunks[1000:]


def test_bad_arguments_are_refused(durable):
    run = job(lambda ctx: ctx.step(say, object()))
    durable.drain()
    assert 'A chunk of step "say"' in get_run(run.pk).error
    with pytest.raises(RunNotFoundError):
        read_stream("nobody")
    for after in ("1", -1, True, 2**63):
        with pytest.raises(ConfigError, match="id of a chunk"):
            read_stream(run.pk, after=after)


def test_an_atomic_step_cannot_emit(durable):
    run = job(lambda ctx: ctx.step(step(atomic=True)(say), "x"))
    durable.drain()
    assert "is atomic, so it cannot emit" in get_run(run.pk).error
    assert stream(run) == []


def test_a_steps_own_rollback_takes_no_chunk_back(durable):
    def regret():
        with transaction.atomic():
            say("said")
            transaction.set_rollback(True)

    run = job(lambda ctx: ctx.step(regret))
    durable.drain()
    assert stream(run) == ["said"]


@pytest.mark.parametrize("error", [ValueError(), RetryAfter("1s")])
def test_a_step_that_runs_again_is_reset_even_if_it_then_says_nothing(durable, error):
    scripts = [["a"], [], ["b"], []]

    @step(retries=3)
    def flaky():
        say(*scripts.pop(0))
        if scripts:
            raise error

    run = job(lambda ctx: [ctx.step(say, "kept"), ctx.step(flaky)])
    durable.advance("1m")
    assert stream(run) == ["kept", "a", "reset", "b", "reset"]
    assert standing(run) == ["kept"]


def test_branches_and_async_steps_emit_under_steps_of_their_own(durable):
    async def speak(word):
        say(word)
        await asyncio.to_thread(say, word.upper())

    async def both(ctx):
        await asyncio.gather(ctx.step(speak, "a"), ctx.step(speak, "b"))

    run = job(both)
    durable.drain()
    steps = {each.data: each.step for each in read_stream(run.pk)}
    assert steps["a"] == steps["A"] != steps["b"] == steps["B"]


def test_steps_that_do_not_emit_make_no_query_for_it(durable):
    job(lambda ctx: [ctx.step(int), ctx.sleep("1s"), ctx.step(int), ctx.sleep("1h")])
    queries = []
    with connection.execute_wrapper(lambda execute, sql, *rest: queries.append(sql) or execute(sql, *rest)):
        durable.advance("1s")
    # Only the claims look, in the statement that they make anyway.
    assert {"claimed_at" in sql for sql in queries if "durable_chunks" in sql} == {True}


def test_an_attempt_may_emit_only_so_much_and_a_stream_keeps_its_newest(durable, monkeypatch):
    monkeypatch.setattr(bounds, "STREAM_BYTES", 100)
    run = job(lambda ctx: [ctx.step(say, letter * 47) for letter in "abcd"] + [ctx.step(say, *["e" * 47] * 3)])
    other = start(workflow(name="other")(lambda ctx: ctx.step(say, "mine")))
    durable.drain()
    assert "has emitted more than" in get_run(run.pk).error
    assert (stream(run), stream(other)) == (["e" * 47] * 2, ["mine"])


def test_a_retry_resets_the_failed_step_alone(durable):
    def fragile():
        say("try")
        Mark.objects.get()

    run = job(lambda ctx: [ctx.step(say, "kept"), ctx.step(fragile)])
    durable.drain()
    Mark.objects.create(key="mended")
    retry(run.pk)
    durable.drain()
    assert stream(run) == ["kept", "try", "reset", "try"]


def test_continue_as_new_carries_the_stream_on_and_a_rewind_resets_only_what_it_cuts(durable):
    def rounds(ctx, n):
        ctx.step(say, f"{n}a")
        ctx.parallel([partial(ctx.step, say, f"{n}b")])
        if n == 1:
            ctx.continue_as_new(2)
        ctx.wait_for_signal("never")

    run = job(rounds, 1)
    durable.drain()
    for _ in range(2):
        rewind(run.pk, 2)
        assert standing(run) == ["1a", "1b", "2a"]
        durable.drain()
        assert standing(run) == ["1a", "1b", "2a", "2b"]


def test_a_stream_is_pruned_and_forgotten_with_its_run(durable):
    talker, subject = workflow(name="talker")(lambda ctx: ctx.step(say, "x")), Mark.objects.create(key="k")
    start(talker, subject=subject), start(talker)
    durable.drain()
    forget(subject)
    assert ChunkBatch.objects.count() == 1
    pruning.prune(timedelta(), signals=False, dry_run=False)
    assert ChunkBatch.objects.count() == 0


def test_the_chunks_of_a_run_that_0_1_deleted_are_not_shown_and_go_with_the_migration(durable):
    talker = workflow(name="talker")(lambda ctx, word: [ctx.step(say, word), ctx.wait_for_signal("never")])
    run = start(talker, "secret", run_id="same")
    durable.drain()
    with connection.cursor() as cursor:
        for table in ("signal_waiters", "checkpoints", "runs"):
            cursor.execute(f"DELETE FROM durable_{table}")
    durable.advance("1s")
    start(talker, "new", run_id="same")
    durable.drain()
    assert stream(run) == ["new"]
    upgrade_rows()
    assert ChunkBatch.objects.count() == 1


@committing
@pytest.mark.parametrize("options", [{}, {"timeout": "1m"}])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_reader_has_a_chunk_while_the_step_still_runs(options, is_async):
    def converse():
        for words in (["one"], ["one", "two"]):
            say(words[-1])
            eventually(lambda: stream(run) == words, 10)  # noqa: B023

    async def aconverse():
        await asyncio.to_thread(converse)

    run = job(lambda ctx: ctx.step(step(**options)(aconverse if is_async else converse)))
    tick()
    assert get_run(run.pk).status == "completed"
    assert "durable-stream" not in [each.name for each in threading.enumerate()]


@committing
def test_emit_does_not_wait_for_a_locked_run_but_the_checkpoint_does():
    def burst():
        with open_transaction(lambda: Run.objects.filter(pk=run.pk).update(woken=True)):
            say(*range(3000))
            assert stream(run) == []

    class Watching(InlineRunner):
        def submit(self, lease, write, rows):
            if rows[0].get("kind") == "step":
                stored.append(len(stream(run)))
            return super().submit(lease, write, rows)

    run, stored = job(lambda ctx: ctx.step(burst)), []
    list(passes(Watching().run))
    assert (get_run(run.pk).status, stored, stream(run)) == ("completed", [3000], list(range(3000)))


@committing
def test_a_write_whose_answer_is_lost_is_stored_once():
    faults = ["after", "before"]

    class Flaky(InlineRunner):
        def submit(self, lease, write, rows):
            if write is stream_statements.append and faults:
                if faults.pop() == "after":
                    write(rows)
                raise OperationalError("the connection broke")
            return super().submit(lease, write, rows)

    run = job(lambda ctx: ctx.step(say, "a", "b"))
    list(passes(Flaky().run))
    assert (faults, stream(run), get_run(run.pk).status) == ([], ["a", "b"], "completed")


@committing
def test_a_step_whose_chunks_cannot_be_stored_is_not_recorded():
    class Broken(InlineRunner):
        def submit(self, lease, write, rows):
            if write is stream_statements.append:
                raise OperationalError("the connection broke")
            return super().submit(lease, write, rows)

        def keeps_trying(self, seconds):
            return False

    run = job(lambda ctx: ctx.step(say, "a"))
    list(passes(Broken().run))
    assert (get_run(run.pk).status, Checkpoint.objects.count()) == ("running", 0)


@committing
def test_an_attempt_that_lost_its_lease_adds_nothing_after_the_reset():
    names, taken_over = ["stale", "fresh"], threading.Event()

    def speak():
        say(name := names.pop(0))
        if name == "stale":
            assert taken_over.wait(PATIENCE)
            say("late")

    run = job(lambda ctx: ctx.step(speak))
    (claim,) = claims.poll(1).claims
    stale = in_thread(run_pass, claim, InlineRunner())
    eventually(lambda: stream(run))
    eventually(lambda: claims.expire(claim.lease) or tick())
    taken_over.set()
    stale.result(PATIENCE)
    assert stream(run) == ["stale", "reset", "fresh"]


@committing
def test_an_attempt_that_overran_adds_nothing_after_the_reset():
    replaced, done = threading.Event(), threading.Event()

    @step(timeout="500ms", retries=1, backoff="1ms")
    def slow():
        say(current_step().attempt)
        if current_step().attempt == 1:
            replaced.wait(PATIENCE)
            say("late")
            done.set()

    run = job(lambda ctx: [ctx.step(slow), replaced.set(), ctx.step(done.wait, PATIENCE), ctx.step(say, "next")])
    eventually(lambda: tick() and get_run(run.pk).has_ended)
    assert done.is_set()
    assert stream(run) == [1, "reset", 2, "next"]


@committing
@pytest.mark.parametrize(("compensate", "expected"), [(False, []), (True, ["after"])])
def test_a_cancel_does_not_make_emit_raise(compensate, expected):
    ended = []
    run = job(lambda ctx: ctx.step(lambda: [cancel(run.pk, compensate=compensate), say("after"), ended.append(1)]))
    tick()
    assert (get_run(run.pk).status, stream(run), ended) == ("cancelled", expected, [1])


@committing
def test_writing_chunks_cannot_starve_the_heartbeat(settings):
    settings.DURABLE = {**settings.DURABLE, "LEASE": "1s"}

    def chatter():
        first = get_run(run.pk).due_at
        eventually(lambda: say(".") or get_run(run.pk).due_at > first, 5)

    run = job(lambda ctx: ctx.step(chatter))
    # With no heartbeat at all, as if each beat had found the run locked.
    run_pass(claims.poll(1).claims[0], Runner())
    assert get_run(run.pk).status == "completed"


@committing
def test_a_batch_cannot_commit_ahead_of_an_earlier_one_of_its_run(postgres_only):
    run = job(lambda ctx: None)
    lease = claims.poll(1).claims[0].lease

    def append(word):
        row = {"step": word, "name": "n", "path": "1", "number": 1, "kind": "data", "data": f'["{word}"]', "total": 1}
        return stream_statements.append([{**lease.fence(), **row}])

    with open_transaction(partial(append, "first")):
        assert not append("second")
    assert append("second")
    assert stream(run) == ["first", "second"]
