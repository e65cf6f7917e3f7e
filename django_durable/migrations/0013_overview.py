from django.db import migrations, models

from django_durable.models import fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_durable", "0012_providers"),
    ]

    operations = [
        migrations.CreateModel(
            name="Tally",
            fields=[
                ("hour", models.BigIntegerField(primary_key=True, serialize=False)),
                ("counted_until", models.BigIntegerField(default=0)),
                ("completed", models.BigIntegerField(default=0)),
                ("failed", models.BigIntegerField(default=0)),
                ("cancelled", models.BigIntegerField(default=0)),
            ],
            options={
                "db_table": "durable_tallies",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Worker",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("host", models.TextField()),
                ("pid", models.BigIntegerField()),
                ("queues", fields.JSONTextField()),
                ("workflows", fields.JSONTextField()),
                ("format", models.SmallIntegerField()),
                ("concurrency", models.BigIntegerField()),
                ("busy", models.IntegerField()),
                ("running", fields.JSONTextField()),
                ("stopping", models.BooleanField()),
                ("started_at", fields.InstantField()),
                ("beat_at", fields.InstantField()),
                ("expires_at", fields.InstantField()),
            ],
            options={
                "db_table": "durable_workers",
                "ordering": ["started_at", "id"],
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.AddField(
            model_name="run",
            name="excused",
            field=models.CharField(max_length=16, null=True),
        ),
        migrations.CreateModel(
            name="Overview",
            fields=[],
            options={
                "verbose_name": "overview",
                "verbose_name_plural": "overview",
                "proxy": True,
                "default_permissions": (),
                "indexes": [],
                "constraints": [],
            },
            bases=("django_durable.worker",),
        ),
    ]
