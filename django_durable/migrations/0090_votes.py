import django.db.models.deletion
from django.db import migrations, models

import django_durable.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_durable", "0014_overview_indexes"),
    ]

    operations = [
        migrations.AddField(
            model_name="approval",
            name="in_favour",
            field=models.SmallIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="approval",
            name="quorum",
            field=models.SmallIntegerField(db_default=1, verbose_name="quorum"),
        ),
        migrations.AlterField(
            model_name="checkpoint",
            name="kind",
            field=models.CharField(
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
                    ("escalation", "Approval escalated"),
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
        migrations.AlterField(
            model_name="setaside",
            name="kind",
            field=models.CharField(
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
                    ("escalation", "Approval escalated"),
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
        migrations.CreateModel(
            name="Exclusion",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("user_key", models.CharField(max_length=255)),
                (
                    "approval",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="exclusions",
                        to="django_durable.approval",
                    ),
                ),
            ],
            options={
                "db_table": "durable_exclusions",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "constraints": [
                    models.UniqueConstraint(fields=("approval", "user_key"), name="durable_exclusion_once")
                ],
            },
        ),
        migrations.CreateModel(
            name="Vote",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("user_key", models.CharField(max_length=255)),
                ("approved", models.BooleanField()),
                ("user_id", django_durable.models.fields.JSONTextField()),
                ("username", models.TextField()),
                ("comment", models.TextField(blank=True)),
                ("data", django_durable.models.fields.JSONTextField()),
                ("decided_at", django_durable.models.fields.InstantField()),
                (
                    "approval",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="votes",
                        to="django_durable.approval",
                    ),
                ),
            ],
            options={
                "db_table": "durable_votes",
                "ordering": ["id"],
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "constraints": [models.UniqueConstraint(fields=("approval", "user_key"), name="durable_vote_once")],
            },
        ),
    ]
