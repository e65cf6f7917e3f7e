"""Taking a connection from a step that has run past its timeout."""

import threading

from django.db import connection, connections

from django_durable import get_run, step, tick
from django_durable.db import revoking
from tests.helpers.shorthand import job


def test_a_step_that_ends_as_it_is_abandoned_closes_its_connection_only_after_the_rollback(
    sqlite_only, transactional_db, monkeypatch
):
    may_end = threading.Event()
    closed = threading.Event()
    events = []
    wrapper_class = type(connections["default"])

    def end_the_step(statement):
        if "query_only" in statement:
            may_end.set()
            # Time enough for a close that does not wait for the rollback.
            closed.wait(0.3)
            events.append("revoked")

    def close(wrapper, close=wrapper_class._close):
        if revoking.is_revoked(wrapper) and not closed.is_set():
            events.append("closed")
            closed.set()
        close(wrapper)

    @step(timeout="1s")
    def overruns():
        connection.cursor().execute("SELECT 1")
        connection.connection.set_trace_callback(end_the_step)
        may_end.wait(45)

    monkeypatch.setattr(wrapper_class, "_close", close)
    run = job(lambda ctx: ctx.step(overruns))
    tick()
    assert closed.wait(45)
    assert (events, get_run(run.id).status) == (["revoked", "closed"], "failed")
