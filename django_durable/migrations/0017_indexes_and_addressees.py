"""Builds every index that is missing, and names the run of each buffered update and callback. It can be run again.

With 0.2, migrating a second PostgreSQL schema dropped indexes from the first.
"""

from typing import Any

from django.db import migrations, models
from django.db.models import F, Q

from django_durable.db.indexes import AddIndexLive, ensure_index


def restore_indexes(apps: Any, schema_editor: Any) -> None:
    for model in apps.get_app_config("django_durable").get_models():
        for index in model._meta.indexes:
            ensure_index(schema_editor, model, index)


def name_addressees(apps: Any, schema_editor: Any) -> None:
    signals = apps.get_model("django_durable", "BufferedSignal")._base_manager.using(schema_editor.connection.alias)
    is_message = Q(token__startswith="durable:update:") | Q(token__startswith="durable:webhook:")
    signals.filter(is_message, run__isnull=False).update(addressee=F("run"))


class Migration(migrations.Migration):
    atomic = False

    dependencies = [
        ("django_durable", "0016_new_columns"),
    ]

    operations = [
        AddIndexLive(
            "run", models.Index(name="durable_run_callback", fields=["id"], condition=Q(callback_error__isnull=False))
        ),
        migrations.RunPython(restore_indexes, migrations.RunPython.noop, hints={"model_name": "run"}),
        migrations.RunPython(name_addressees, migrations.RunPython.noop, hints={"model_name": "bufferedsignal"}),
    ]
