import django.db.models.deletion
from django.db import migrations, models

import django_durable.models.fields

KINDS = [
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
    ("withdrawal", "Approval closed"),
    ("child", "Child started"),
    ("join", "Wait for a child"),
    ("map", "Fan-out"),
    ("now", "Time"),
    ("uuid", "UUID"),
]


class Migration(migrations.Migration):
    dependencies = [
        ("django_durable", "0014_overview_indexes"),
    ]

    operations = [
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
            ],
            options={
                "verbose_name": "subscriber",
                "verbose_name_plural": "subscribers",
                "db_table": "durable_subscribers",
                "abstract": False,
                "default_permissions": ("view",),
                "base_manager_name": "objects",
            },
        ),
        migrations.AddField(
            model_name="bufferedsignal",
            name="expires_at",
            field=django_durable.models.fields.InstantField(null=True, verbose_name="expires"),
        ),
        migrations.AddField(
            model_name="bufferedsignal",
            name="place",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="bufferedsignal",
            name="restart_with",
            field=models.TextField(null=True),
        ),
        migrations.AddField(
            model_name="bufferedsignal",
            name="restarts",
            field=models.CharField(max_length=255, null=True),
        ),
        migrations.AddField(
            model_name="bufferedsignal",
            name="topic",
            field=models.CharField(max_length=255, null=True),
        ),
        migrations.AddField(
            model_name="run",
            name="restart_token",
            field=models.CharField(max_length=255, null=True),
        ),
        migrations.AddField(
            model_name="run",
            name="restartable",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AddField(
            model_name="run",
            name="was_due_at",
            field=django_durable.models.fields.InstantField(null=True),
        ),
        migrations.AddField(
            model_name="signalwaiter",
            name="watches",
            field=models.CharField(max_length=255, null=True),
        ),
        migrations.AlterField(
            model_name="checkpoint",
            name="kind",
            field=models.CharField(choices=KINDS, max_length=16, verbose_name="kind"),
        ),
        migrations.AlterField(
            model_name="setaside",
            name="kind",
            field=models.CharField(choices=KINDS, max_length=16, verbose_name="kind"),
        ),
        migrations.AddIndex(
            model_name="broadcast",
            index=models.Index(fields=["topic", "id"], name="durable_broadcast_order"),
        ),
        migrations.AddField(
            model_name="subscriber",
            name="run",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="+",
                to="django_durable.run",
                verbose_name="run",
            ),
        ),
        migrations.AddIndex(
            model_name="subscriber",
            index=models.Index(
                condition=models.Q(("dormant_since", None)), fields=["topic", "heard"], name="durable_subscriber_behind"
            ),
        ),
        migrations.AddIndex(
            model_name="subscriber",
            index=models.Index(fields=["run"], name="durable_subscriber_run"),
        ),
    ]
