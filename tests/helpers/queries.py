"""Recording the statements that some code runs."""

from contextlib import contextmanager

from django.db import connection


@contextmanager
def statements():
    """Those on this app's tables, apart from the one with which SQLite takes its write lock."""
    seen = []

    def note(execute, sql, params, many, context):
        if "durable_" in sql.replace("django_durable", "") and not sql.endswith("WHERE 0"):
            seen.append((sql, params))
        return execute(sql, params, many, context)

    with connection.execute_wrapper(note):
        yield seen
