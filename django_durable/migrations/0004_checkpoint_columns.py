from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_durable", "0003_run_columns"),
    ]

    operations = [
        migrations.AddField(
            model_name="checkpoint",
            name="began_after",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="path",
            field=models.TextField(null=True),
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="seen",
            field=models.BigIntegerField(null=True),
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
    ]
