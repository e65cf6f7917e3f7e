"""An upgrade from the released code itself, which git takes from the history and real processes run."""

from django.conf import settings
from django.db import connection
from django.utils import timezone
from django_q.models import OrmQ
from django_q.signing import SignedPackage

from django_durable import get_run, signal, start, tick
from django_durable.models import Checkpoint, Run
from django_durable.names import digest
from tests.app.flows.upgraded import QUEUE
from tests.app.models import Mark
from tests.helpers.processes import eventually
from tests.helpers.releases import migrate
from tests.helpers.stored_runs import check_that_stored_runs_resume

SHORT_LEASE = {"LEASE": "2s"}
SOON = "45s"


def column(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return [value for (value,) in cursor.fetchall()]


def echo_through(released, run_ids):
    """Start runs and signal them with the released code, half before they wait, and see a worker finish them."""
    runs = Run.objects.filter(pk__in=run_ids)
    early, late = run_ids[::2], run_ids[1::2]
    released(
        f"for each in {run_ids}: durable.start('echoes', run_id=each)",
        f"for each in {early}: durable.signal(each, each)",
    )
    eventually(lambda: runs.filter(pk__in=late, status="suspended", due_at=None).count() == len(late))
    released(f"for each in {late}: assert durable.signal(each, each).delivered")
    eventually(lambda: runs.filter(status="completed").count() == len(run_ids))


def test_the_new_code_finishes_the_runs_of_a_released_worker_that_was_killed(
    release, released, worker, gate, admin_client, staff
):
    released(
        "from tests.stored.make import write_runs; write_runs()",
        f"durable.start('charges_at_gate', {gate.path!r}, run_id='killed')",
    )
    old = worker("--queue", QUEUE, "--concurrency", "2", durable=SHORT_LEASE, cwd=release)
    gate.reached()
    before = [f"before-{each}" for each in range(20)]
    echo_through(released, before)
    old.kill()

    migrate()
    for run in map(get_run, before):
        assert run.result == [run.id, f"{run.generation}-4"]
        assert Mark.objects.filter(key=run.id).count() == 1

    gate.open()
    new = worker("--queue", QUEUE)
    killed = get_run("killed").wait(SOON)
    new.kill()
    assert (gate.arrivals[0], killed.result) == (old.pid, new.pid)
    charges = Mark.objects.filter(key__startswith="charge").values_list("key", flat=True)
    assert list(charges) == [f"charge {killed.generation}-1"] * len(gate.arrivals)
    assert set(Run.objects.values_list("format", flat=True)) == {1}

    Mark.objects.all().delete()
    Run.objects.filter(queue=QUEUE).delete()
    check_that_stored_runs_resume(timezone.now(), admin_client, staff)


def test_a_new_run_has_the_new_format_and_so_has_an_old_one_once_it_continues_as_new(released):
    released("durable.start('starts_afresh', run_id='old')", "durable.tick()")
    migrate()
    began, new = get_run("old"), start("echoes")
    signal("old"), signal(new.id, "heard")
    eventually(lambda: (tick(), not Run.objects.exclude(status="completed").exists())[1])
    old, new = get_run("old"), get_run(new.id)
    assert (began.format, old.format, new.format) == (1, 3, 3)
    assert old.result == [f"{began.generation}-2", digest(old.generation, "step", "key", "1")]
    assert new.result == ["heard", digest(new.generation, "step", "key", "1")]


def test_a_task_that_the_released_code_enqueued_runs_on_a_new_cluster(released, spawn):
    released("durable.start('stored', 'cluster', run_id='cluster')", "durable.tick()")
    migrate()
    assert SignedPackage.loads(OrmQ.objects.get().payload)["func"] == "django_durable.worker.cluster.run_step"
    # No worker is up to send the task again.
    spawn("qcluster", settings={"Q_CLUSTER": {**settings.Q_CLUSTER, "poll": 0.05}})
    eventually(Checkpoint.objects.filter(name="elsewhere", status="completed").exists)
    eventually(lambda: not OrmQ.objects.exists())
    tick()
    assert get_run("cluster").result == "elsewhere"


def test_the_migration_rewrites_no_table_and_no_index(postgres_only, released):
    released("from tests.stored.make import write_runs; write_runs()")
    files = "SELECT relname || ' ' || pg_relation_filenode(oid) FROM pg_class WHERE relname ~ '^durable_'"
    before = set(column(files))
    migrate()
    assert any(each.startswith("durable_runs ") for each in before) and before <= set(column(files))


def test_a_worker_leaves_a_run_of_a_later_format_alone(spawn):
    later, known = start("quick", "later"), start("quick", "known")
    Run.objects.filter(pk=later.id).update(format=99)
    assert spawn("durable_worker", "--once").wait() == 0
    assert (get_run(later.id).status, get_run(known.id).status) == ("pending", "completed")
    assert list(Mark.objects.values_list("key", flat=True)) == ["known"]
