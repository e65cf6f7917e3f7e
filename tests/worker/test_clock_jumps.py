"""PostgreSQL under libfaketime, whose clock jumps while workers are at work."""

import pytest

from tests.helpers.processes import eventually
from tests.helpers.servers import query

pytestmark = pytest.mark.parametrize("cluster", ["clock"], indirect=True)


@pytest.fixture
def site(cluster, spawn):
    """Migrate the cluster. Returns the options for its processes, and a function that runs Python beside it."""
    options = {
        "env": {"DATABASE_URL": cluster.url()},
        "database": {"NAME": "postgres"},
        "durable": {"LEASE": "3s", "POLL_INTERVAL": "100ms"},
    }

    def run(code):
        script = f"from django_durable import *; from django.core.management import call_command; {code}"
        assert spawn("shell", "--no-imports", "-c", script, **options).wait() == 0

    return options, lambda code: run(f"call_command('migrate', verbosity=0); {code}"), run


def test_after_a_jump_forward_a_worker_keeps_its_run_and_the_limit_holds(cluster, site, worker, gate):
    options, begin, _ = site
    begin(f"[start('limited_at_gate', {gate.path!r}) for _ in range(2)]")
    workers = [worker(**options), worker(**options)]
    gate.reached()
    # A worker can notice a jump only once it has read the clock.
    have_polled = "SELECT count(*) FROM pg_stat_activity WHERE state = 'idle' AND query LIKE 'WITH RECURSIVE%lanes%'"
    eventually(lambda: query(cluster.url(), have_polled) == [(2,)])
    cluster.set_offset(60)
    for each in workers:
        each.says("clock has jumped by +60 s")
    (jumped_at,) = query(cluster.url(), "SELECT extract(epoch FROM now())")[0]
    # By then the workers would have taken over, had the lease not been renewed.
    eventually(lambda: query(cluster.url(), f"SELECT extract(epoch FROM now()) > {jumped_at} + 4")[0][0])
    assert len(gate.arrivals) == 1 and not any("taken over" in each.output for each in workers)
    gate.open()
    eventually(lambda: query(cluster.url(), "SELECT status FROM durable_runs") == [("completed",)] * 2)
    assert len(gate.arrivals) == 2


def test_after_a_day_forward_and_back_schedules_and_new_runs_go_on(cluster, site, worker, monkeypatch):
    options, begin, run = site

    def count(where):
        return query(cluster.url(), f"SELECT count(*) FROM durable_runs WHERE {where}")[0][0]

    begin("schedule('beat', 'quick', every='200ms')")
    process = worker("--queue", "default", **options)
    eventually(lambda: count("id LIKE 'beat@%'"))
    cluster.set_offset(86400)
    process.says("clock has jumped by +86400 s")
    run("start('heavy', run_id='from the future'); schedule('later', 'quick', every='200ms')")
    cluster.set_offset(0)
    process.says("clock was set back")
    before = count("id LIKE 'beat@%'")
    eventually(lambda: count("id LIKE 'beat@%'") > before + 2 and count("id LIKE 'later@%'") > 2)
    assert count("id = 'from the future' AND due_at <= extract(epoch FROM now()) * 1e6") == 1
