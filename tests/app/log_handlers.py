"""A log handler that uses the database, as those do that store a site's log there."""

import logging

from django.db import connection


class QueryingHandler(logging.Handler):
    def emit(self, record):
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1")
