"""Adds nullable columns and one table, and changes one name in Python alone."""

import django.db.models.deletion
from django.db import migrations, models

import django_durable.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_durable", "0015_earlier_rows"),
    ]

    operations = [
        migrations.AddField("run", "subject_db", models.CharField(max_length=255, null=True)),
        migrations.AddField("run", "has_undo", models.BooleanField(null=True)),
        migrations.AddField("run", "suspended_by", models.CharField(max_length=32, null=True)),
        migrations.AddField("run", "callback_error", models.TextField(null=True)),
        migrations.AddField("schedule", "subject_db", models.CharField(max_length=255, null=True)),
        migrations.AddField("schedule", "missed_until", django_durable.models.fields.InstantField(null=True)),
        migrations.AddField("webhook", "unwraps_forms", models.BooleanField(null=True)),
        migrations.AddField("limitticket", "starts", models.IntegerField(null=True)),
        migrations.CreateModel(
            name="EarlierEvent",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("position", models.IntegerField()),
                ("value", django_durable.models.fields.JSONTextField(null=True)),
                ("set_at", django_durable.models.fields.InstantField(null=True)),
                (
                    "run",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="django_durable.run",
                    ),
                ),
            ],
            options={
                "db_table": "durable_earlier_events",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "constraints": [
                    models.UniqueConstraint(fields=("run", "position"), name="durable_earlier_event_position")
                ],
            },
        ),
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.AlterField(
                    "webhook", "dedupe", models.BooleanField(default=False, verbose_name="ignores a repeated body")
                ),
                migrations.RemoveIndex("bufferedsignal", "durable_signal_restarts"),
                migrations.RenameField("bufferedsignal", "restarts", "addressee"),
                migrations.AlterField(
                    "bufferedsignal", "addressee", models.CharField(db_column="restarts", max_length=255, null=True)
                ),
                migrations.AddIndex(
                    "bufferedsignal",
                    models.Index(
                        name="durable_signal_restarts",
                        fields=["addressee"],
                        condition=models.Q(addressee__isnull=False),
                    ),
                ),
            ]
        ),
    ]
