"""Log handlers that use the database, as those do that store a site's log there, or act as if it had failed."""

import logging
import threading

from django.db import connection


class QueryingHandler(logging.Handler):
    def emit(self, record):
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1")


class HangingHandler(logging.Handler):
    """Hangs on the worker's own records. It takes no lock, so that each still reaches the handlers before it."""

    def handle(self, record):
        if "has been in step" in record.msg or "The database failed" in record.msg:
            threading.Event().wait()


class RaisingHandler(logging.Handler):
    """Raises on the worker's own records."""

    def emit(self, record):
        if "has been in step" in record.msg or not hasattr(record, "run_id"):
            raise ConnectionError("the log's server is down")
