"""`manage.py durable_worker`, as a real process."""

import io
import logging
import signal as signals

import psutil
import pytest
from django.core.management import CommandError, call_command
from django.db import transaction

from django_durable import cancel, get_run, signal, start, workflow
from django_durable.models import BufferedSignal, Run, SignalWaiter
from django_durable.worker.printing import Printer
from tests.helpers.processes import eventually, in_thread, open_transaction
from tests.helpers.shorthand import marks

pytestmark = pytest.mark.django_db(transaction=True)

SOON = "45s"


def suspended(run):
    eventually(lambda: get_run(run.id).status == "suspended")
    return run


@pytest.mark.parametrize("number", [signals.SIGTERM, signals.SIGINT])
def test_stopping_finishes_the_step_in_flight_and_hands_the_run_back(worker, spawn, gate, number):
    process, run = worker(), start("gated", gate.path)
    gate.reached()
    process.send(number)
    process.says("stopping")
    gate.open()
    assert process.wait() == 0
    assert (get_run(run.id).status, run.checkpoints.count(), marks()) == ("pending", 2, ["before"])
    call_command("durable_worker", "--once")
    assert (get_run(run.id).result, marks()) == (process.pid, ["before", "after"])


def test_once_serves_its_queues_and_leaves_workflows_that_it_has_no_code_for(spawn):
    @workflow
    def only_in_the_new_release(ctx):
        pass

    unknown, light, heavy = start(only_in_the_new_release), start("quick"), start("heavy")
    process = spawn("durable_worker", "--once", "--queue", "heavy", "--queue", "typo")
    assert process.wait() == 0
    assert [get_run(run.id).status for run in (unknown, light, heavy)] == ["pending", "pending", "completed"]
    assert "No workflow here uses the queue 'typo'" in process.output

    process = spawn("durable_worker", "--once")
    assert process.wait() == 0
    assert [get_run(run.id).status for run in (unknown, light)] == ["pending", "completed"]
    events = [line.split(repr(light.id))[1].strip() for line in process.output.splitlines() if light.id in line]
    assert [event.split(" in ")[0] for event in events] == ["started", "step 'mark_once' completed", "completed"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--concurrency", "0"], "1 or more"), (["--poll-interval", "5"], "no unit"), (["--poll-interval=0s"], "zero")],
)
def test_bad_options_are_refused(arguments, message):
    with pytest.raises(CommandError, match=message):
        call_command("durable_worker", *arguments)


def test_concurrency_bounds_the_passes_in_flight(worker, gate):
    runs = [start("gated", gate.path) for _ in range(3)]
    worker("--concurrency", "2")
    gate.reached(2)
    # The third may be claimed for a moment, since it might need no slot.
    eventually(lambda: sorted(Run.objects.values_list("status", flat=True)) == ["pending", "running", "running"])
    assert len(gate.arrivals) == 2
    gate.open()
    assert [run.wait(SOON).status for run in runs] == ["completed"] * 3


def test_work_and_timers_do_not_wait_for_the_poll(worker):
    worker("--poll-interval", "1h", durable={"LEASE": "3h"})
    assert start("naps", "300ms").wait(SOON).status == "completed"
    run = suspended(start("awaits", "t"))
    signal("t", "woken")
    assert run.wait(SOON).result == "woken"


def test_polling_alone_is_correct(worker):
    worker("--poll-interval", "100ms", durable={"NOTIFY": False})
    assert start("naps", "200ms").wait(SOON).status == "completed"
    run = suspended(start("collects", "t"))
    with transaction.atomic():
        assert [signal("t", each).delivered for each in (1, 2, "stop")] == [True, False, False]
    assert run.wait(SOON).result == [1, 2]


def test_parked_runs_cost_the_worker_no_thread_and_no_memory(worker):
    process = psutil.Process(worker("--concurrency", "1").pid)

    def park(tokens):
        with transaction.atomic():
            for token in tokens:
                start("awaits", f"t{token}")
        eventually(lambda: not Run.objects.exclude(status="suspended").exists(), patience=150)
        eventually(lambda: process.num_threads() <= 5)
        return process.memory_info().rss

    memory = park(range(300))
    more_memory = park(range(300, 2300))
    assert SignalWaiter.objects.count() == 2300
    # SQLite's page cache fills to 2 MiB a connection.
    assert more_memory - memory < 8 * 2**20


def test_bulk_sender_does_not_hold_up_other_runs(postgres_only, worker):
    worker()
    waiting = suspended(start("awaits", "bulk-0"))

    def send_many():
        for number in range(10_000):
            signal(f"bulk-{number}", number)
        for number in range(200):
            start("heavy", run_id=f"bulk-{number}")

    with open_transaction(send_many):
        assert start("quick").wait(SOON).status == "completed"
        assert get_run(waiting.id).status == "suspended"
    assert waiting.wait(SOON).result == 0
    eventually(lambda: not Run.objects.unfinished().exists())
    eventually(lambda: BufferedSignal.objects.filter(routed=True).count() == 9_999)


def test_worker_goes_on_after_a_bulk_sender_where_writers_take_turns(sqlite_only, worker):
    worker(database={"OPTIONS": {"timeout": 0.05}})
    waiting = suspended(start("awaits", "bulk-9999"))
    with transaction.atomic():
        for number in range(10_000):
            signal(f"bulk-{number}", number)
    assert waiting.wait(SOON).result == 9999


def test_open_transaction_on_a_running_run_does_not_hold_up_the_others(postgres_only, worker, gate):
    worker("--concurrency", "1", "--poll-interval", "100ms")
    held = start("gated", gate.path)
    gate.reached()
    with transaction.atomic():
        cancel(held.id)
        gate.open()
        assert in_thread(lambda: start("quick").wait(SOON).status).result() == "completed"
        transaction.set_rollback(True)
    assert held.wait(SOON).status == "completed"
    assert len(gate.arrivals) == 1


def test_cancel_during_a_step_starts_no_further_step(worker, gate):
    process, run = worker(), start("gated", gate.path)
    gate.reached()
    assert cancel(run.id)
    gate.open()
    process.says("discarded")
    assert (get_run(run.id).status, marks()) == ("cancelled", ["before"])


def test_threads_share_a_connection_pool_smaller_than_their_number(psycopg3_only, worker):
    pooled = {"CONN_MAX_AGE": 0, "OPTIONS": {"pool": {"min_size": 1, "max_size": 3}}}
    # That check is about the shop's django-q2 step.
    worker(database=pooled, settings={"SILENCED_SYSTEM_CHECKS": ["django_durable.E008"]})
    with transaction.atomic():
        runs = [start("quick", str(number)) for number in range(30)]
    assert {run.wait(SOON).status for run in runs} == {"completed"}


def test_server_side_binding_works(psycopg3_only, spawn, worker):
    binding = {"database": {"OPTIONS": {"server_side_binding": True}}}
    worker(**binding)
    run = suspended(start("collects", "t"))
    send = """
from django_durable import signal, start
start("quick"), signal("t", 1), signal("t", 2, idempotency_key="k"), signal("t", "stop"), signal("unclaimed")
"""
    assert spawn("shell", "-c", send, **binding).wait() == 0
    assert run.wait(SOON).result == [1, 2]
    assert start("naps", "50ms").wait(SOON).status == "completed"


def test_a_line_that_the_stream_cannot_encode_is_escaped_and_no_write_overflows_a_pipe():
    class Pipe(io.BytesIO):
        def write(self, data):
            sizes.append(len(data))
            return super().write(data)

    sizes, pipe = [], Pipe()
    printer = Printer(io.TextIOWrapper(pipe, "ascii"))
    for _ in range(500):
        printer.handle(logging.makeLogRecord({"levelno": logging.INFO, "msg": "café"}))
    printer.close()
    assert (pipe.getvalue().count(b" caf\\xe9\n"), max(sizes) <= 4096) == (500, True)


def test_a_burst_of_lines_is_printed_whole_and_in_order_and_a_warning_at_once():
    printer = Printer(stream := io.StringIO())

    def log(level, number):
        printer.handle(logging.makeLogRecord({"levelno": level, "msg": str(number)}))

    def printed():
        return [int(line.split()[-1]) for line in stream.getvalue().splitlines()]

    for number in range(100):
        log(logging.WARNING if number == 99 else logging.INFO, number)
    assert printed() == list(range(100))
    log(logging.INFO, 100), log(logging.INFO, 101)
    eventually(lambda: printed() == list(range(102)))
    printer.close()
