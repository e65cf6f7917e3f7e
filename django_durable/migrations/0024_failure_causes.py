"""Adds the cause of a run's failure, and what a worker's row says about its passes and its next heartbeat."""

from django.db import migrations, models

import django_durable.db.fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_durable", "0023_set_aside_endings"),
    ]

    operations = [
        migrations.AddField("run", "failure_cause", models.CharField(max_length=32, null=True)),
        migrations.AddField("worker", "passes", models.IntegerField(db_default=0)),
        migrations.AddField("worker", "late_at", django_durable.db.fields.InstantField(db_default=0)),
    ]
