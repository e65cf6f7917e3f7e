"""Migrating one schema leaves the others alone, and the indexes that 0.2 dropped come back."""

from django.core.management import call_command
from django.db import connection


def indexes(schema=None):
    with connection.cursor() as cursor:
        if connection.vendor == "sqlite":
            cursor.execute("SELECT name FROM sqlite_master WHERE type = 'index' AND name LIKE 'durable%'")
        else:
            cursor.execute(
                "SELECT indexname FROM pg_indexes WHERE schemaname = %s AND tablename ~ '^durable'",
                [schema or "public"],
            )
        return {name for (name,) in cursor.fetchall()}


def test_migrating_a_second_schema_drops_no_index_of_the_first(postgres_only, spawn, request):
    def run(sql):
        connection.cursor().execute(sql)

    before = indexes()
    run("CREATE SCHEMA staging; CREATE TABLE staging.django_migrations (LIKE public.django_migrations INCLUDING ALL)")
    request.addfinalizer(lambda: run("DROP SCHEMA staging CASCADE"))
    process = spawn("migrate", "django_durable", database={"OPTIONS": {"options": "-c search_path=staging,public"}})
    assert process.wait() == 0
    assert "durable_run_lane" in before and indexes() == indexes("staging") == before


def test_a_migration_restores_the_indexes_that_are_missing(transactional_db):
    before = indexes()
    call_command("migrate", "django_durable", "0016", verbosity=0)
    for name in "durable_run_lane", "durable_signal_restarts":
        connection.cursor().execute(f"DROP INDEX {name}")
    call_command("migrate", "django_durable", verbosity=0)
    assert indexes() == before
