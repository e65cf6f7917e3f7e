"""What the hot paths cost in statements, and that those statements use their indexes."""

import re

import pytest
from django.db import connection, transaction

from django_durable import signal, start, tick, workflow
from django_durable.engine.execution import run_pass
from django_durable.engine.runner import Runner
from django_durable.features.limits import admission_sql
from django_durable.features.limits.models import LimitTicket
from django_durable.features.monitoring import statements as monitoring_statements
from django_durable.features.repairs.retries import wake_now
from django_durable.models import Approval, BufferedSignal, Checkpoint, Run, SignalWaiter, Webhook
from django_durable.runs import claims, run_sql
from django_durable.runs.subject_model import SubjectLink
from django_durable.signals import signal_sql
from django_durable.worker.main import WorkerProcess
from tests.helpers.queries import statements

pytestmark = pytest.mark.django_db(transaction=True)


def plans_of(seen):
    explain = "EXPLAIN" if connection.vendor == "postgresql" else "EXPLAIN QUERY PLAN"
    plans = {}
    for sql, params in seen:
        with connection.cursor() as cursor:
            cursor.execute(f"{explain} {sql}", params)
            plans[sql] = "\n".join(row[-1] for row in cursor.fetchall())
    return plans


def one_pass():
    """How many statements a pass makes once it is claimed, if it trusts its lease as a worker's pass does."""
    runner = Runner()
    runner.vouches_for = lambda claim: True
    (claim,) = claims.poll(1).claims
    with statements() as seen:
        run_pass(claim, runner)
    return len(seen)


@pytest.fixture
def stepper():
    @workflow
    def stepper(ctx, steps: int):
        ctx.wait_for_signal(ctx.run_id)
        for number in range(steps):
            ctx.step(abs, number)

    return stepper


def test_statements_per_start_signal_resume_and_step(stepper):
    with statements() as seen:
        start(stepper, 5, run_id="r")
    assert len(seen) == 1
    # The wait and the suspension. On SQLite the first is a lock, a waiter, a look at the buffer and a checkpoint.
    assert one_pass() == (2 if connection.vendor == "postgresql" else 5)
    with statements() as seen:
        assert signal("r").delivered
    assert len(seen) == (1 if connection.vendor == "postgresql" else 3)
    # One for each step, and the end. The history comes with the claim.
    assert one_pass() == 5 + 1
    with statements() as seen:
        assert not signal("r").delivered
    assert len(seen) == 2


def test_a_claim_ends_the_sleep_that_made_the_run_due():
    run = start("naps", "1h")
    tick()
    wake_now(run.id, 1)
    assert one_pass() == 2
    assert [each.status for each in run.checkpoints.all()] == ["completed", "completed"]


def test_worker_commits_many_runs_writes_together(monkeypatch):
    @workflow
    def three_steps(ctx):
        for number in range(3):
            ctx.step(abs, number)

    for _ in range(200):
        start(three_steps)
    seen, statement = [], run_sql.record.statement
    monkeypatch.setattr(run_sql.record, "statement", lambda **given: seen.append(1) or statement(**given))
    WorkerProcess(concurrency=50, poll_interval=1, once=True).run()
    assert Run.objects.filter(status="completed").count() == 200
    assert 0 < len(seen) < Checkpoint.objects.count() == 600


def test_hot_statements_scan_no_table(stepper):
    common = {"workflow": "stepper", "status": "suspended", "created_at": 0}
    ids = [f"parked-{number}" for number in range(5000)]
    Run.objects.bulk_create(Run(id=each, **common) for each in ids)
    Checkpoint.objects.bulk_create(
        Checkpoint(run_id=each, position=1, kind="signal", status="waiting", created_at=0) for each in ids
    )
    SignalWaiter.objects.bulk_create(SignalWaiter(token=each, run_id=each, position=1, created_at=0) for each in ids)
    BufferedSignal.objects.bulk_create(BufferedSignal(token=f"old-{each}", sent_at=0, routed=True) for each in ids)
    if connection.vendor == "postgresql":
        connection.cursor().execute("ANALYZE")

    with statements() as seen:
        start("naps", "1ms")
        start(stepper, 1, run_id="direct"), start(stepper, 1, run_id="buffered")
        signal("buffered"), signal("unclaimed")
        tick()
        signal("direct"), signal("direct")
        tick()

    plans = plans_of(seen)
    scan = r"Seq Scan on durable_(runs|checkpoints|signal_waiters|buffered)|SCAN (durable_|run|due|own|waiter|buffered)"
    # Reading the whole index of unrouted signals is the point of that index.
    lines = [(sql, line) for sql, plan in plans.items() for line in plan.splitlines() if "unrouted" not in line]
    # The table of pauses has a row for each pause, and is usually empty.
    lines = [each for each in lines if "durable_pauses" not in each[1]]
    assert [each for each in lines if re.search(scan, each[1])] == []
    (claim,) = [plan for sql, plan in plans.items() if "SET status = 'running'" in sql]
    assert "durable_run_lane" in claim


def test_searching_and_filtering_runs_scans_no_table(admin_client):
    ids = [f"parked-{number}" for number in range(5000)]
    common = {"workflow": "w", "status": "suspended", "created_at": 0, "subject_type": "shop.order"}
    Run.objects.bulk_create(Run(id=each, subject_id=each[7:], **common) for each in ids)
    Checkpoint.objects.bulk_create(
        Checkpoint(run_id=each, position=1, kind="signal", status="waiting", created_at=0) for each in ids
    )
    SignalWaiter.objects.bulk_create(SignalWaiter(token=each, run_id=each, position=1, created_at=0) for each in ids)
    Webhook.objects.bulk_create(Webhook(signal_token=each, created_at=0) for each in ids)
    SubjectLink.objects.bulk_create(SubjectLink(run_id=each, subject_type="shop.user", subject_id=each) for each in ids)
    LimitTicket.objects.bulk_create(
        LimitTicket(run_id=each, line=int(each[7:]) % 500, priority=0, state="waiting") for each in ids
    )
    if connection.vendor == "postgresql":
        connection.cursor().execute("ANALYZE")
    for query in ("q=12", "q=%2312", "q=Order+12", "due=now", "attention=needed"):
        with statements() as seen:
            page = admin_client.get(f"/admin/django_durable/run/?{query}")
        assert [run.pk for run in page.context["cl"].result_list] == ["parked-12"] * query.startswith("q")
        lines = [line for plan in plans_of(seen).values() for line in plan.splitlines()]
        # These indexes hold only the few rows that are looked for, and there are few workers and pauses.
        partial = "unrouted|replaced|dispatched|revoked|run_callback|signal_restarts|durable_workers|durable_pauses"
        scans = [each for each in lines if re.search(r"Seq Scan on durable_(?!buffered)|SCAN (durable_|[A-Z]\d)", each)]
        assert [each for each in scans if not re.search(partial, each)] == [], query


def test_the_inbox_is_read_in_order_from_an_index(admin_client):
    run = start("quick")
    Approval.objects.bulk_create(Approval(run_id=run.id, title="A claim", created_at=each) for each in range(3000))
    with connection.cursor() as cursor:
        cursor.execute("ANALYZE")
    with statements() as seen:
        assert admin_client.get("/admin/django_durable/approval/").status_code == 200
    counted, listed = [plan for sql, plan in plans_of(seen).items() if "ORDER BY COALESCE" in sql]
    for plan in (counted, listed):
        assert "durable_approval_urgency" in plan and not re.search("Sort|TEMP B-TREE", plan)


def test_taking_a_signal_does_not_sort_a_backlog_that_nothing_has_analyzed(postgres_only):
    with transaction.atomic(), connection.cursor() as cursor:
        BufferedSignal.objects.bulk_create(BufferedSignal(token="t", sent_at=0) for _ in range(10_000))
        with statements() as seen:
            assert [row[1] for row in signal_sql.oldest(token="t", before=1)] == [
                BufferedSignal.objects.earliest("id").id
            ]
        cursor.execute(f"EXPLAIN {seen[0][0]}", seen[0][1])
        assert "Sort" not in str(cursor.fetchall())


def test_counting_slots_does_not_read_a_line_that_grew_after_its_table_was_vacuumed(postgres_only):
    def join(state, count):
        LimitTicket.objects.bulk_create(LimitTicket(line=1, priority=0, state=state) for _ in range(count))

    join("waiting", 300)
    with connection.cursor() as cursor:
        cursor.execute("ANALYZE durable_turns")
        LimitTicket.objects.all().delete()
        cursor.execute("VACUUM (TRUNCATE false) durable_turns")
    with transaction.atomic(), connection.cursor() as cursor:
        join("waiting", 5000), join("admitted", 1), join("taken", 2)
        with statements() as seen:
            assert admission_sql.queue_usage(rows='[{"line": 1, "concurrency": 4}]', limit=1)[0][1] == 3
            assert monitoring_statements.limit_queues(queues=1, limit=1)[0][2] == 3
        for sql, params in seen:
            cursor.execute(f"EXPLAIN ANALYZE {sql}", params)
            assert re.findall(r"Rows Removed by Filter: \d{3,}", str(cursor.fetchall())) == []


@pytest.mark.parametrize("queues", [[], ["default"]])
@pytest.mark.parametrize("take_over", [True, False])
def test_a_poll_is_not_planned_afresh_each_time(psycopg3_only, queues, take_over):
    """Planning it takes five times as long as running it."""
    connection.close()
    for _ in range(40):
        start("quick")
        assert claims.poll(8, queues, take_over=take_over).claims
    with connection.cursor() as cursor:
        cursor.execute("SELECT custom_plans FROM pg_prepared_statements WHERE statement ~ '^WITH RECURSIVE lanes'")
        # PostgreSQL always plans the first five.
        assert cursor.fetchall() == [(5,)]


@pytest.mark.parametrize(
    ("unflushed", "ends_a_sleep", "expected"), [(True, False, "off"), (True, True, "on"), (False, False, "on")]
)
def test_only_a_workers_claim_that_writes_no_checkpoint_is_left_unflushed(
    postgres_only, unflushed, ends_a_sleep, expected
):
    def setting():
        with connection.cursor() as cursor:
            cursor.execute("SHOW synchronous_commit")
            return cursor.fetchone()[0]

    run = start("naps", "1h")
    if ends_a_sleep:
        tick(), wake_now(run.id, 1)
    with transaction.atomic():
        assert claims.poll(1, unflushed=unflushed).claims
        assert setting() == expected
    assert setting() == "on"
