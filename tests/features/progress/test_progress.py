"""`current_step().save_progress()`."""

import threading
from contextlib import nullcontext, suppress
from decimal import Decimal

import pytest
from django.db import transaction

from django_durable import cancel, current_step, get_run, retry, rewind, start, step, tick
from django_durable.features.progress.hooks import Progress
from django_durable.features.progress.models import SavedProgress
from django_durable.models import Run
from tests.helpers.admin import MARKUP, page_of, text_of
from tests.helpers.processes import PATIENCE, in_thread
from tests.helpers.shorthand import job, marks
from tests.worker.helpers import running


def counting(found, retries=0):
    """Return a step that notes the progress that it finds, saves one more, and fails unless that is 2."""

    @step(retries=retries)
    def count():
        found.append(current_step().progress)
        current_step().save_progress((found[-1] or 0) + 1)
        assert current_step().progress == 2

    return count


def test_each_call_has_its_own_progress_which_later_attempts_read(durable):
    found = []
    count = counting(found, retries=1)
    run = job(lambda ctx: [ctx.step(count), ctx.parallel([lambda: ctx.step(count)] * 2)])
    durable.advance("1m")
    assert (get_run(run.id).status, found) == ("completed", [None, 1, None, None, 1, 1])


def test_a_thread_that_reads_during_the_first_save_does_not_hide_it(transactional_db, monkeypatch):
    is_opening, is_saved = threading.Event(), threading.Event()
    open_store = Progress.open

    def open_slowly(*arguments):
        if not is_opening.is_set():
            is_opening.set()
            assert is_saved.wait(PATIENCE)
        return open_store(*arguments)

    def work():
        info = current_step()
        reader = in_thread(lambda: info.progress)
        assert is_opening.wait(PATIENCE)
        info.save_progress(5)
        is_saved.set()
        return [reader.result(PATIENCE), info.progress]

    monkeypatch.setattr(Progress, "open", open_slowly)
    run = job(lambda ctx: ctx.step(work))
    tick()
    assert get_run(run.id).result == [5, 5]


def test_a_retry_keeps_the_progress_and_a_rewind_starts_afresh(durable):
    found = []
    count = counting(found)
    run = job(lambda ctx: ctx.step(count))
    durable.drain(), retry(run.id), durable.drain(), rewind(run.id, 1)
    assert not SavedProgress.objects.exists()
    durable.drain()
    assert found == [None, 1, None]


def test_continue_as_new_and_pruning_delete_it(durable, run_it):
    def flow(ctx, again):
        ctx.step(lambda: current_step().save_progress(again))
        return again and ctx.continue_as_new(False)

    job(flow, True), durable.advance("1h")
    assert [each.value for each in SavedProgress.objects.all()] == [False]
    run_it("prune --older-than 1m")
    assert not SavedProgress.objects.exists()


@pytest.mark.parametrize("in_worker", [False, True])
def test_an_async_step_saves_a_value_that_keeps_its_type(transactional_db, in_worker):
    value = (Decimal("1.10"), {3: b"x"})

    @step(retries=1, backoff=0)
    async def resumes():
        if current_step().progress is None:
            await current_step().asave_progress(value)
            raise ConnectionError
        return current_step().progress == value

    run = job(lambda ctx: ctx.step(resumes))
    with running(2) if in_worker else nullcontext(tick()):
        assert run.wait("45s").result is True


def test_progress_is_rolled_back_with_the_transaction_that_it_was_saved_in(durable):
    def batches():
        current_step().save_progress(1)
        with suppress(ZeroDivisionError), transaction.atomic():
            current_step().save_progress(2)
            raise ZeroDivisionError
        return current_step().progress

    run = job(lambda ctx: ctx.step(batches))
    durable.drain()
    assert get_run(run.id).result == SavedProgress.objects.get().value == 1


async def forgets_to_await():
    current_step().save_progress(1)


def in_another_databases_transaction():
    with transaction.atomic("other"):
        current_step().save_progress(1)


@pytest.mark.django_db(databases=["default", "other"])
@pytest.mark.parametrize(
    ("fn", "error"),
    [
        (step(atomic=True)(lambda: current_step().save_progress(1)), "is atomic, so it cannot save its progress"),
        (forgets_to_await, "await current_step().asave_progress(value)"),
        (in_another_databases_transaction, "Save it after the atomic() block"),
        (lambda: current_step().save_progress("x" * 2**16), "the limit is 65,536"),
        (lambda: current_step().save_progress(object()), "The progress of step"),
    ],
)
def test_a_save_that_could_not_be_kept_is_refused(durable, fn, error):
    run = job(lambda ctx: ctx.step(fn))
    durable.drain()
    assert error in get_run(run.id).error and not SavedProgress.objects.exists()


def test_the_runs_page_and_the_command_show_it(durable, admin_client, run_it):
    run = job(lambda ctx: ctx.step(lambda: current_step().save_progress({"row": MARKUP})))
    durable.drain()
    page = admin_client.get(page_of(run.id))
    assert "Saved progress" in page.text and MARKUP not in page.text and MARKUP in text_of(page)
    assert MARKUP in run_it(f"show {run.id}")


def test_an_attempt_that_has_lost_its_run_saves_nothing_and_goes_no_further(transactional_db):
    saved, go_on, went_on = threading.Event(), threading.Event(), []

    def stale():
        current_step().save_progress(1)
        saved.set(), go_on.wait(PATIENCE)
        current_step().save_progress(2)
        went_on.append(True)

    with running(2):
        run = job(lambda ctx: ctx.step(stale))
        assert saved.wait(PATIENCE)
        cancel(run.id), go_on.set()
    assert (SavedProgress.objects.get().value, went_on) == (1, [])


def test_a_step_resumes_where_its_worker_was_killed(worker, gate):
    run = start("exports_rows", gate.path)
    process = worker()
    gate.reached(), process.kill(), gate.open()
    # The lease runs out.
    Run.objects.update(due_at=0)
    tick()
    assert (get_run(run.id).status, marks()) == ("completed", [f"row {each}" for each in range(4)])
