"""Forcing the order of two connections' statements."""

from contextlib import contextmanager

from django.db import connection

from django_durable import signal
from django_durable.models import BufferedSignal
from django_durable.signals import routing
from tests.helpers.processes import PATIENCE, eventually, in_thread, open_transaction


@contextmanager
def at_statement(statement, action, *, after=False):
    """Call `action` once, just before or after this connection runs `statement`."""
    pending = [action]

    def wrapper(execute, sql, params, many, context):
        hit = pending and sql == statement.text[connection.vendor]
        if hit and not after:
            pending.pop()()
        result = execute(sql, params, many, context)
        if hit and after:
            pending.pop()()
        return result

    with connection.execute_wrapper(wrapper):
        yield
    assert not pending, "the statement was never run"


def elsewhere(fn, *args, **kwargs):
    return in_thread(fn, *args, **kwargs).result(PATIENCE)


def send_and_route():
    signal("t", "payload")
    routing.route_all()
    assert BufferedSignal.objects.get().routed


def is_blocked():
    """Whether a connection waits for a lock. SQLite does not say, and has one writer at a time."""
    if connection.vendor == "sqlite":
        return True
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'")
        return cursor.fetchall()


def overlap(first, second):
    """`second` comes to write while `first` has not committed. Returns their results, or the second's error."""
    writes = []

    def note_write(execute, sql, *more):
        writes.append(sql.startswith(("BEGIN", "DELETE")) or "FOR NO KEY UPDATE" in sql)
        return execute(sql, *more)

    def watched():
        with connection.execute_wrapper(note_write):
            return second()

    with open_transaction(first) as result:
        loser = in_thread(watched)
        eventually(lambda: any(writes) and is_blocked())
    return result, loser.exception(PATIENCE) or loser.result()
