"""Fills this project's tables on PostgreSQL by copying, in SQL, rows that the engine wrote."""

from django.apps import apps
from django.db import connection, models

from benchmarks.checks import TrialFailed


def is_text(field: models.Field) -> bool:
    # The column's type decides, because the JSON fields are text too, and a wait keeps its tokens in one.
    return field.db_type(connection).startswith(("text", "varchar"))


class Original:
    """Every row that mentions a unique text, such as a run's id, as it stands now."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._snapshots: dict[type[models.Model], str] = {}
        with connection.cursor() as cursor:
            for index, model in enumerate(apps.get_app_config("django_durable").get_models()):
                snapshot = f'"{index} {text}"'
                cursor.execute(
                    f'CREATE TEMPORARY TABLE {snapshot} AS SELECT * FROM "{model._meta.db_table}" AS row '
                    "WHERE strpos(row::text, %s) > 0",
                    [text],
                )
                if cursor.rowcount:
                    self._snapshots[model] = snapshot
        if not self._snapshots:
            raise TrialFailed(f"no row mentions {text}")

    def copy(self, count: int) -> None:
        """Insert the rows `count` times, each time with the text replaced by one as random as a run's id."""
        with connection.cursor() as cursor:
            # Skips the foreign key triggers, which would double the time. The copies are consistent as made.
            cursor.execute("SET session_replication_role = replica")
            cursor.execute("SET work_mem = '256MB'")
            for model, snapshot in self._snapshots.items():
                cursor.execute(self._insert(model, snapshot), {"text": self.text, "count": count})
            cursor.execute("RESET session_replication_role")
            cursor.execute("RESET work_mem")

    def _insert(self, model: type[models.Model], snapshot: str) -> str:
        fields = [
            field
            for field in model._meta.concrete_fields
            if not field.generated and not isinstance(field, models.AutoField)
        ]
        columns = [f'"{field.column}"' for field in fields]
        values = [
            f"replace(original.{column}, %(text)s, fresh.text)" if is_text(field) else f"original.{column}"
            for field, column in zip(fields, columns, strict=True)
        ]
        return f"""
            INSERT INTO "{model._meta.db_table}" ({", ".join(columns)})
            SELECT {", ".join(values)}
            FROM (SELECT md5(%(text)s || n) AS text FROM generate_series(1, %(count)s) AS n ORDER BY 1) fresh,
                 {snapshot} original
        """
