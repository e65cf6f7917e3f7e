"""A migration operation that adds an index to a table while workers are using it."""

from typing import Any

from django.db import migrations


class AddIndexLive(migrations.AddIndex):
    """Adds an index, and is safe to run again after an interruption.

    On PostgreSQL the index is built concurrently, so the migration needs `atomic = False`.
    """

    def database_forwards(self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any) -> None:
        model = to_state.apps.get_model(app_label, self.model_name)
        if self.allow_migrate_model(schema_editor.connection.alias, model):
            options = {"concurrently": True} if schema_editor.connection.vendor == "postgresql" else {}
            # A build that was interrupted leaves an invalid index of this name.
            schema_editor.execute(f"DROP INDEX {'CONCURRENTLY' if options else ''} IF EXISTS {self.index.name}")
            schema_editor.add_index(model, self.index, **options)
