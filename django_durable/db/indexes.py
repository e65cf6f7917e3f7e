"""For migrations: an index on a table that workers are using."""

from typing import Any

from django.db import migrations


class AddIndexLive(migrations.AddIndex):
    """On PostgreSQL it is built concurrently, so its migration needs `atomic = False`. It can be run again."""

    def database_forwards(self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any) -> None:
        model = to_state.apps.get_model(app_label, self.model_name)
        if self.allow_migrate_model(schema_editor.connection.alias, model):
            how = {"concurrently": True} if schema_editor.connection.vendor == "postgresql" else {}
            # A build that was interrupted leaves an invalid index of this name.
            schema_editor.execute(f"DROP INDEX {'CONCURRENTLY' if how else ''} IF EXISTS {self.index.name}")
            schema_editor.add_index(model, self.index, **how)
