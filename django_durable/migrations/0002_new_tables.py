import django.db.models.deletion
from django.db import migrations, models

import django_durable.models.fields
import django_durable.models.turn


class Migration(migrations.Migration):
    dependencies = [
        ("django_durable", "0001_initial"),
    ]

    operations = [
        # Its table keeps its name, so workers of 0.1 go on serving their cron workflows from it.
        migrations.RenameModel(
            old_name="Schedule",
            new_name="ServedCron",
        ),
        migrations.CreateModel(
            name="Delivery",
            fields=[
                ("key", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("received_at", django_durable.models.fields.InstantField(db_index=True)),
            ],
            options={
                "db_table": "durable_deliveries",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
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
                ("queues", django_durable.models.fields.JSONTextField()),
                ("workflows", django_durable.models.fields.JSONTextField()),
                ("format", models.SmallIntegerField()),
                ("concurrency", models.BigIntegerField()),
                ("busy", models.IntegerField()),
                ("running", django_durable.models.fields.JSONTextField()),
                ("stopping", models.BooleanField()),
                ("started_at", django_durable.models.fields.InstantField()),
                ("beat_at", django_durable.models.fields.InstantField()),
                ("expires_at", django_durable.models.fields.InstantField()),
            ],
            options={
                "db_table": "durable_workers",
                "ordering": ["started_at", "id"],
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Broadcast",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("topic", models.CharField(max_length=255, verbose_name="topic")),
                ("payload", django_durable.models.fields.JSONTextField(null=True, verbose_name="payload")),
                ("place", models.BigIntegerField()),
                ("sent_at", django_durable.models.fields.InstantField(verbose_name="sent")),
            ],
            options={
                "verbose_name": "broadcast",
                "verbose_name_plural": "broadcasts",
                "db_table": "durable_broadcasts",
                "abstract": False,
                "default_permissions": ("view",),
                "base_manager_name": "objects",
                "indexes": [models.Index(fields=["topic", "id"], name="durable_broadcast_order")],
            },
        ),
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
        migrations.CreateModel(
            name="ChunkBatch",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("run_began", models.BigIntegerField()),
                ("step", models.CharField(max_length=32)),
                ("name", models.CharField(max_length=255)),
                ("path", models.TextField()),
                ("number", models.IntegerField()),
                ("kind", models.CharField(max_length=8)),
                ("data", models.TextField()),
                ("total", models.BigIntegerField()),
                ("ends_history", models.BooleanField(default=False)),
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
                "db_table": "durable_chunks",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [models.Index(fields=["run", "id"], name="durable_chunk_run")],
                "constraints": [models.UniqueConstraint(fields=("step", "number"), name="durable_chunk_number")],
            },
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
                            ("subscription", "Subscribed"),
                            ("broadcast", "Wait for a broadcast"),
                            ("until", "Wait for a row"),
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
        migrations.CreateModel(
            name="Subscriber",
            fields=[
                ("token", models.CharField(max_length=255, primary_key=True, serialize=False)),
                ("topic", models.CharField(max_length=255, verbose_name="topic")),
                ("heard", models.BigIntegerField()),
                ("dormant_since", django_durable.models.fields.InstantField(null=True)),
                ("created_at", django_durable.models.fields.InstantField(verbose_name="since")),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="django_durable.run",
                        verbose_name="run",
                    ),
                ),
            ],
            options={
                "verbose_name": "subscriber",
                "verbose_name_plural": "subscribers",
                "db_table": "durable_subscribers",
                "abstract": False,
                "default_permissions": ("view",),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(
                        condition=models.Q(("dormant_since", None)),
                        fields=["topic", "heard"],
                        name="durable_subscriber_behind",
                    ),
                    models.Index(fields=["run"], name="durable_subscriber_run"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Turn",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("line", models.BigIntegerField()),
                ("name", models.CharField(max_length=255)),
                ("key", models.CharField(max_length=255)),
                ("concurrency", models.IntegerField(null=True)),
                ("rate", models.IntegerField(null=True)),
                ("period", models.BigIntegerField(null=True)),
                ("call", models.TextField()),
                ("priority", models.SmallIntegerField()),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("waiting", "Waiting"),
                            ("admitted", "Admitted"),
                            ("taken", "Taken"),
                            ("spent", "Spent"),
                            ("pause", "Pause"),
                        ],
                        max_length=16,
                    ),
                ),
                ("lease", models.CharField(max_length=32, null=True)),
                ("expires_at", models.BigIntegerField(null=True)),
                ("counts_until", models.BigIntegerField(null=True)),
                ("look_at", models.BigIntegerField(null=True)),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django_durable.models.turn.leave_for_admission,
                        related_name="+",
                        to="django_durable.run",
                    ),
                ),
            ],
            options={
                "db_table": "durable_turns",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(fields=["line", "state", "-priority", "id"], name="durable_turn_order"),
                    models.Index(fields=["run"], name="durable_turn_run"),
                    models.Index(
                        condition=models.Q(("counts_until__isnull", False)),
                        fields=["line", "counts_until"],
                        name="durable_turn_counted",
                    ),
                    models.Index(
                        condition=models.Q(("look_at__isnull", False)), fields=["look_at"], name="durable_turn_look"
                    ),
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
