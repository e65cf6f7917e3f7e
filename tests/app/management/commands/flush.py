"""A quicker `flush`, which Django calls after every test that commits.

Django's own truncates every table, and then makes the content types and permissions again.
That takes longer than most tests do.
"""

from django.contrib.auth.models import Permission
from django.contrib.contenttypes.models import ContentType
from django.core.management.commands import flush
from django.db import connections, transaction

# `migrate` fills these tables, and no test changes them.
KEPT = {ContentType._meta.db_table, Permission._meta.db_table}
SMALL_TABLE_BYTES = 64 * 1024


class Command(flush.Command):
    def handle(self, *, database, **options):
        connection = connections[database]
        existing = connection.introspection.django_table_names(only_existing=True, include_views=False)
        tables = [table for table in existing if table not in KEPT]
        with transaction.atomic(using=database), connection.cursor() as cursor:
            if connection.vendor == "sqlite":
                for table in tables:
                    cursor.execute(f"DELETE FROM {table}")
            elif would_affect_query_plans(cursor, tables):
                cursor.execute(f"TRUNCATE {', '.join(tables)}")
            else:
                cursor.execute("; ".join(f"DELETE FROM {table}" for table in tables))


def would_affect_query_plans(cursor, tables):
    """Whether a table is large or has been analyzed. Unlike TRUNCATE, DELETE leaves its size and its row count."""
    cursor.execute(
        "SELECT 1 FROM pg_class WHERE relname = ANY(%s) AND (reltuples >= 0 OR pg_relation_size(oid) > %s)",
        [tables, SMALL_TABLE_BYTES],
    )
    return bool(cursor.fetchall())
