"""Log handlers that use the database, as those do that store a site's log there, or act as if it had failed."""

import logging
import threading

from django.db import OperationalError, connection


class QueryingHandler(logging.Handler):
    def emit(self, record):
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1")


class HangingHandler(logging.Handler):
    def handle(self, record):
        if "has been in step" in record.msg:
            threading.Event().wait()


class RaisingHandler(logging.Handler):
    def handle(self, record):
        if "has been in step" in record.msg:
            raise OperationalError("the connection is lost")
