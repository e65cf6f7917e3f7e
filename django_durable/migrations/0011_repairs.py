import django.db.models.deletion
from django.db import migrations, models

import django_durable.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_durable", "0010_hook_and_cluster_indexes"),
    ]

    operations = [
        migrations.AlterModelOptions(
            name="run",
            options={
                "base_manager_name": "objects",
                "permissions": [
                    ("send_signal", "Can send signals and updates"),
                    ("rewind_run", "Can rewind runs"),
                    ("forget_run", "Can forget every run about an object"),
                ],
                "verbose_name": "run",
                "verbose_name_plural": "runs",
            },
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="began_after",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="run",
            name="mended",
            field=django_durable.models.fields.JSONTextField(null=True),
        ),
        migrations.CreateModel(
            name="SetAside",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("position", models.IntegerField(verbose_name="position")),
                ("path", models.TextField(null=True)),
                ("seen", models.BigIntegerField(null=True)),
                ("began_after", models.BigIntegerField(null=True)),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("step", "Step"),
                            ("undo", "Undo step"),
                            ("sleep", "Sleep"),
                            ("signal", "Wait for a signal"),
                            ("update", "Wait for an update"),
                            ("any", "Wait for any"),
                            ("event", "Event"),
                            ("webhook", "Webhook minted"),
                            ("callback", "Wait for a callback"),
                            ("approval", "Approval requested"),
                            ("decision", "Wait for a decision"),
                            ("withdrawal", "Approval closed"),
                            ("child", "Child started"),
                            ("join", "Wait for a child"),
                            ("map", "Fan-out"),
                            ("now", "Time"),
                            ("uuid", "UUID"),
                        ],
                        max_length=16,
                        verbose_name="kind",
                    ),
                ),
                ("name", models.TextField(verbose_name="name")),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("sleeping", "Sleeping"),
                            ("waiting", "Waiting"),
                            ("retrying", "Retrying"),
                            ("completed", "Completed"),
                            ("failed", "Failed"),
                            ("timed_out", "Timed out"),
                            ("cancelled", "Cancelled"),
                        ],
                        max_length=16,
                        verbose_name="status",
                    ),
                ),
                ("result", django_durable.models.fields.JSONTextField(null=True, verbose_name="result")),
                ("error", django_durable.models.fields.JSONTextField(null=True, verbose_name="error")),
                ("token", models.CharField(max_length=255, null=True)),
                ("detail", django_durable.models.fields.JSONTextField(null=True)),
                ("attempts", models.IntegerField(default=0, verbose_name="attempts")),
                ("wake_at", django_durable.models.fields.InstantField(null=True, verbose_name="wakes")),
                ("replaced_by", models.CharField(blank=True, max_length=255, verbose_name="replaced by")),
                ("created_at", django_durable.models.fields.InstantField(verbose_name="started")),
                ("ended_at", django_durable.models.fields.InstantField(null=True, verbose_name="ended")),
                ("round", models.IntegerField()),
                (
                    "action",
                    models.CharField(
                        choices=[("rewind", "Rewind"), ("retry", "Forced retry")],
                        max_length=16,
                        verbose_name="set aside by",
                    ),
                ),
                ("set_aside_at", django_durable.models.fields.InstantField(verbose_name="set aside")),
                ("offer", models.BigIntegerField(null=True)),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="django_durable.run",
                    ),
                ),
            ],
            options={
                "verbose_name": "checkpoint that was set aside",
                "verbose_name_plural": "checkpoints that were set aside",
                "db_table": "durable_set_aside",
                "ordering": ["round", "position"],
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [models.Index(fields=["run", "round", "position"], name="durable_set_aside_run")],
            },
        ),
    ]
