"""Adds what `forget()` needs after an adoption, a continue_as_new and a restart."""

import django.db.models.deletion
from django.db import migrations, models

import django_durable.db.fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_durable", "0025_failure_indexes"),
    ]

    operations = [
        migrations.AddField("subjectlink", "adopted_by", models.CharField(max_length=63, null=True)),
        migrations.AddIndex(
            "subjectlink",
            models.Index(condition=models.Q(("token__isnull", False)), fields=["token"], name="durable_link_token"),
        ),
        migrations.AddField("auditentry", "former_subjects", models.TextField(null=True)),
        migrations.CreateModel(
            name="PastToken",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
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
                ("token", models.CharField(max_length=255)),
                ("left_at", django_durable.db.fields.InstantField()),
            ],
            options={
                "db_table": "durable_past_tokens",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [models.Index(fields=["token"], name="durable_past_token")],
                "constraints": [models.UniqueConstraint(fields=("run", "token"), name="durable_past_token_key")],
            },
        ),
    ]
