"""What an atomic step's transaction covers, and what becomes of one that a step leaves open."""

import pytest
from django.db import connections, transaction

from django_durable import current_step, dismiss, get_run, stats, step, tick
from django_durable.features.monitoring.attention import needing_attention
from django_durable.models import Run
from tests.app.flows.worker import mark
from tests.app.models import Mark, Place
from tests.helpers.shorthand import job, marks

both = pytest.mark.django_db(transaction=True, databases=["default", "other"])
OTHER = Mark.objects.using("other")


def in_own_block():
    with transaction.atomic("other"):
        OTHER.create(key="row")


WRITES = [
    lambda: OTHER.create(key="row"),
    in_own_block,
    lambda: OTHER.update_or_create(key=str(OTHER.count())),
    lambda: (OTHER.bulk_create([Mark()]), transaction.on_commit(list, using="other")),
    lambda: (list(OTHER.select_for_update()), in_own_block()),
]


@both
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(("failures", "rows"), [(3, 0), (2, 1)])
@pytest.mark.parametrize("options", [{}, {"timeout": "1m"}])
def test_an_atomic_steps_writes_to_a_second_database_roll_back_with_it(write, failures, rows, options):
    @step(atomic=True, retries=2, backoff=0, **options)
    def writes():
        write()
        assert current_step().attempt > failures

    job(lambda ctx: ctx.step(writes)), tick()
    assert (OTHER.count(), connections["other"].in_atomic_block, connections["other"].get_autocommit()) == (
        rows,
        False,
        True,
    )


@pytest.mark.django_db(databases=["default", "other"])
def test_so_they_do_under_the_test_kit(durable):
    job(lambda ctx: ctx.step(step(atomic=True, name="writes")(lambda: (in_own_block(), 1 / 0)))).wait()
    assert not OTHER.exists()


@both
def test_a_database_that_the_step_does_not_use_is_not_connected_to():
    connections["other"].close()
    run = job(lambda ctx: ctx.step(step(atomic=True, name="writes")(lambda: mark("row"))))
    tick()
    assert (get_run(run.pk).status, connections["other"].connection) == ("completed", None)


@both
def test_a_step_that_hides_an_error_of_the_second_database_fails():
    @step(atomic=True)
    def hides():
        mark("row")
        row = OTHER.create()
        with pytest.raises(Exception, match=r"(?i)unique"):
            OTHER.create(pk=row.pk)

    run = job(lambda ctx: ctx.step(hides))
    tick()
    assert (get_run(run.pk).status, marks(), OTHER.count()) == ("failed", [], 0)


@both
def test_a_foreign_key_that_fails_the_commit_leaves_nothing_in_the_second_database():
    @step(atomic=True)
    def writes():
        OTHER.create()
        Place.objects.create(mark_id=99999)

    run = job(lambda ctx: ctx.step(writes))
    tick()
    assert (get_run(run.pk).status, OTHER.count()) == ("failed", 0)


@both
def test_an_atomic_step_may_close_a_second_database_that_it_has_not_used():
    closes = step(atomic=True, name="closes")(lambda: connections["other"].close())
    run = job(lambda ctx: (ctx.step(lambda: OTHER.count()), ctx.step(closes), ctx.step(lambda: OTHER.count())))
    tick()
    assert get_run(run.pk).status == "completed"


def enters_a_block():
    transaction.atomic().__enter__()
    mark("lost")


def turns_autocommit_off():
    transaction.set_autocommit(False, using="other")
    OTHER.create(key="lost")


@both
@pytest.mark.parametrize(
    ("fn", "atomic"), [(enters_a_block, False), (enters_a_block, True), (turns_autocommit_off, False)]
)
def test_a_step_that_leaves_a_transaction_open_fails(fn, atomic):
    run = job(lambda ctx: ctx.step(step(atomic=atomic, name="leaves")(lambda: fn())))
    tick()
    assert get_run(run.pk).status == "failed" and "left a transaction open" in get_run(run.pk).error
    assert (marks(), OTHER.count()) == ([], 0)


@pytest.mark.parametrize("atomic", [False, True])
def test_so_it_does_under_the_test_kit(durable, atomic):
    run = job(lambda ctx: ctx.step(step(atomic=atomic, name="leaves")(lambda: enters_a_block()))).wait()
    assert ("left a transaction open" in run.error, marks()) == (True, [])


@both
def test_when_an_on_commit_callback_raises_the_rest_run_and_the_run_needs_attention(admin_client):
    @step(atomic=True)
    def registers():
        transaction.on_commit(lambda: mark(f"sees {Run.objects.get().checkpoints.count()}"), using="other")
        transaction.on_commit(lambda: 1 / 0)
        transaction.on_commit(lambda: mark("last"))

    run = job(lambda ctx: ctx.step(registers))
    tick()
    assert (get_run(run.pk).status, sorted(marks())) == ("completed", ["last", "sees 1"])
    assert (stats()["failed_callbacks"], needing_attention(Run.objects.all(), 0).count()) == (1, 1)
    assert "raised ZeroDivisionError" in admin_client.get(f"/admin/django_durable/run/{run.pk}/change/").text
    assert "on_commit callback raised in 1 run" in admin_client.get("/admin/django_durable/overview/").text
    assert (dismiss(run.pk), dismiss(run.pk), stats()["failed_callbacks"]) == (True, False, 0)


@both
def test_a_step_that_discards_its_writes_still_has_its_result():
    @step(atomic=True)
    def tries():
        mark("row"), OTHER.create(), transaction.on_commit(lambda: mark("callback"))
        current_step().discard_writes()
        return "refused"

    run = job(lambda ctx: ctx.step(tries))
    tick()
    assert (get_run(run.pk).result, run.checkpoints.get().status) == ("refused", "completed")
    assert (marks(), OTHER.count()) == ([], 0)


@both
def test_a_run_of_an_earlier_format_goes_on_after_its_step_left_a_transaction_open(caplog):
    run = job(lambda ctx: ctx.step(lambda: enters_a_block()))
    Run.objects.update(format=2), tick()
    assert get_run(run.pk).status == "completed" and "left a transaction open" in caplog.text
