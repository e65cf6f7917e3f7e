"""Changes names in Python alone. Every table, column and index stays as it is."""

from django.db import migrations, models

import django_durable.models.fields
import django_durable.runs.checkpoint_kinds

KIND = models.CharField(choices=django_durable.runs.checkpoint_kinds.choices, max_length=16, verbose_name="kind")


class Migration(migrations.Migration):
    dependencies = [
        ("django_durable", "0013_run_cause_position"),
    ]

    operations = [
        migrations.RenameModel("Turn", "LimitTicket"),
        migrations.RenameModel("Tally", "HourlyCount"),
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.AlterField("checkpoint", "kind", KIND.clone()),
                migrations.AlterField("setaside", "kind", KIND.clone()),
                migrations.RemoveIndex("run", "durable_run_trouble"),
                migrations.RenameField("run", "excused", "acknowledged"),
                migrations.AlterField(
                    "run", "acknowledged", models.CharField(db_column="excused", max_length=16, null=True)
                ),
                migrations.AddIndex(
                    "run",
                    models.Index(
                        name="durable_run_trouble",
                        fields=["status", "workflow", "created_at", "id"],
                        condition=models.Q(("acknowledged__isnull", True), ("status__in", ["blocked", "failed"])),
                    ),
                ),
                migrations.RenameField("run", "mended", "rewind_state"),
                migrations.AlterField(
                    "run", "rewind_state", django_durable.models.fields.JSONTextField(db_column="mended", null=True)
                ),
                migrations.RenameField("run", "setbacks", "failed_passes"),
                migrations.AlterField("run", "failed_passes", models.IntegerField(db_column="setbacks", default=0)),
            ]
        ),
    ]
