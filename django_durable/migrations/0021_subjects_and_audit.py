"""Adds the tables of the audit trail and of subjects, and a nullable column to schedules."""

import django.db.models.deletion
import django.db.models.manager
from django.db import migrations, models

import django_durable.db.fields
import django_durable.features.audit.models


class Migration(migrations.Migration):
    dependencies = [
        ("django_durable", "0020_pauses_progress_deadlines"),
    ]

    operations = [
        migrations.CreateModel(
            name="AuditEntry",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("about", models.CharField(max_length=300, null=True)),
                ("tenant", models.CharField(max_length=63, null=True, verbose_name="tenant")),
                ("action", models.CharField(max_length=32, verbose_name="action")),
                ("username", models.TextField(blank=True, verbose_name="by")),
                (
                    "via",
                    models.CharField(
                        choices=[
                            ("admin", "the admin"),
                            ("http", "HTTP"),
                            ("command", "the command"),
                            ("code", "code"),
                        ],
                        max_length=16,
                        verbose_name="through",
                    ),
                ),
                ("reason", models.TextField(blank=True, verbose_name="reason")),
                ("detail", models.TextField(blank=True, verbose_name="detail")),
                ("at", django_durable.db.fields.InstantField(verbose_name="time")),
            ],
            options={
                "verbose_name": "audit trail entry",
                "verbose_name_plural": "audit trail entries",
                "db_table": "durable_audit",
                "ordering": ["id"],
                "abstract": False,
                "default_permissions": ("view",),
                "base_manager_name": "unscoped",
                "default_manager_name": "unscoped",
            },
            managers=[
                ("unscoped", django.db.models.manager.Manager()),
            ],
        ),
        migrations.CreateModel(
            name="SubjectLink",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("subject_type", models.CharField(max_length=255)),
                ("subject_id", models.CharField(max_length=255)),
                ("subject_db", models.CharField(max_length=255, null=True)),
                ("is_inherited", models.BooleanField(default=False)),
                ("token", models.CharField(max_length=255, null=True)),
                ("topic", models.CharField(max_length=255, null=True)),
                ("webhook_id", models.BigIntegerField(null=True)),
                ("signal_id", models.BigIntegerField(null=True)),
                ("idempotency_key", models.CharField(max_length=255, null=True)),
            ],
            options={
                "db_table": "durable_subject_links",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.AddField(
            model_name="schedule",
            name="other_subjects",
            field=models.TextField(null=True),
        ),
        migrations.AddField(
            model_name="auditentry",
            name="run",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django_durable.features.audit.models.cascade_unless_restarting,
                related_name="audit_entries",
                to="django_durable.run",
                verbose_name="run",
            ),
        ),
        migrations.AddField(
            model_name="subjectlink",
            name="run",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="subject_links",
                to="django_durable.run",
            ),
        ),
        migrations.AddIndex(
            model_name="auditentry",
            index=models.Index(condition=models.Q(("run__isnull", False)), fields=["run"], name="durable_audit_run"),
        ),
        migrations.AddIndex(
            model_name="auditentry",
            index=models.Index(
                condition=models.Q(("about__isnull", False)), fields=["about"], name="durable_audit_about"
            ),
        ),
        migrations.AddIndex(
            model_name="subjectlink",
            index=models.Index(fields=["subject_id", "subject_type"], name="durable_link_subject"),
        ),
        migrations.AddIndex(
            model_name="subjectlink",
            index=models.Index(condition=models.Q(("run__isnull", False)), fields=["run"], name="durable_link_run"),
        ),
        migrations.AddIndex(
            model_name="subjectlink",
            index=models.Index(
                condition=models.Q(("webhook_id__isnull", False)), fields=["webhook_id"], name="durable_link_webhook"
            ),
        ),
    ]
