from django.db import migrations, models

import django_durable.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_durable", "0006_claimed_at"),
    ]

    operations = [
        # Its table keeps its name, so workers of 0.1 go on serving their cron workflows from it.
        migrations.RenameModel("Schedule", "ServedCron"),
        migrations.CreateModel(
            name="Schedule",
            fields=[
                ("id", models.CharField(max_length=255, primary_key=True, serialize=False, verbose_name="id")),
                ("in_code", models.BooleanField(default=False)),
                ("workflow", models.CharField(max_length=255, verbose_name="workflow")),
                ("input", django_durable.models.fields.JSONTextField(null=True, verbose_name="input")),
                ("cron", models.CharField(blank=True, max_length=255, verbose_name="cron")),
                ("every", models.DurationField(null=True, verbose_name="every")),
                ("timezone", models.CharField(blank=True, max_length=255, verbose_name="time zone")),
                ("overlap", models.CharField(default="allow", max_length=16, verbose_name="overlap")),
                ("paused", models.BooleanField(default=False, verbose_name="paused")),
                ("subject_type", models.CharField(max_length=255, null=True)),
                ("subject_id", models.CharField(max_length=255, null=True)),
                ("captured", models.TextField(null=True)),
                ("next_at", django_durable.models.fields.InstantField(null=True, verbose_name="next")),
                ("last_run_id", models.CharField(max_length=255, null=True, verbose_name="last run")),
                ("skipped", models.BigIntegerField(default=0)),
                ("error", models.TextField(blank=True, verbose_name="error")),
            ],
            options={
                "verbose_name": "schedule",
                "verbose_name_plural": "schedules",
                "db_table": "durable_timetable",
                "abstract": False,
                "default_permissions": ("view", "change"),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(
                        condition=models.Q(("next_at__isnull", False)),
                        fields=["workflow", "next_at"],
                        name="durable_timetable_next",
                    ),
                    models.Index(
                        condition=models.Q(("subject_id__isnull", False)),
                        fields=["subject_id", "subject_type"],
                        name="durable_timetable_subject",
                    ),
                ],
                "constraints": [
                    models.CheckConstraint(
                        condition=models.Q(
                            models.Q(("in_code", False), ("next_at__isnull", False), ("paused", False)),
                            models.Q(("in_code", False), ("next_at__isnull", True), ("paused", True)),
                            models.Q(("in_code", True), ("next_at__isnull", True)),
                            _connector="OR",
                        ),
                        name="durable_timetable_state",
                    )
                ],
            },
        ),
    ]
