import django.db.models.functions.comparison
import django.db.models.lookups
from django.db import migrations, models

from django_durable.db.indexes import AddIndexLive


class Migration(migrations.Migration):
    atomic = False
    dependencies = [
        ("django_durable", "0008_webhook_columns"),
    ]

    operations = [
        AddIndexLive(
            model_name="approval",
            index=models.Index(
                models.F("status"),
                models.Func(
                    "expires_at",
                    output_field=models.BigIntegerField(),
                    template="COALESCE(%(expressions)s, 9223372036854775807)",
                ),
                models.F("created_at"),
                models.F("id"),
                name="durable_approval_urgency",
            ),
        ),
        AddIndexLive(
            model_name="bufferedsignal",
            index=models.Index(
                condition=models.Q(("restarts__isnull", False)), fields=["restarts"], name="durable_signal_restarts"
            ),
        ),
        AddIndexLive(
            model_name="checkpoint",
            index=models.Index(
                condition=models.Q(("status", "waiting"), ("token__isnull", False)),
                fields=["run"],
                name="durable_checkpoint_dispatched",
            ),
        ),
        AddIndexLive(
            model_name="checkpoint",
            index=models.Index(
                condition=models.Q(("kind", "map")), fields=["run", "position"], name="durable_checkpoint_maps"
            ),
        ),
        AddIndexLive(
            model_name="run",
            index=models.Index(
                models.F("queue"),
                models.F("workflow"),
                models.F("version"),
                models.F("format"),
                models.F("priority"),
                django.db.models.functions.comparison.Coalesce("due_at", -1, output_field=models.BigIntegerField()),
                condition=models.Q(
                    django.db.models.lookups.GreaterThanOrEqual(
                        django.db.models.functions.comparison.Coalesce(
                            "due_at", -1, output_field=models.BigIntegerField()
                        ),
                        0,
                    )
                ),
                name="durable_run_lane",
            ),
        ),
        AddIndexLive(
            model_name="run",
            index=models.Index(
                condition=models.Q(("ended_at__isnull", False)), fields=["ended_at", "status"], name="durable_run_ended"
            ),
        ),
        AddIndexLive(
            model_name="run",
            index=models.Index(
                condition=models.Q(("excused__isnull", True), ("status__in", ["blocked", "failed"])),
                fields=["status", "workflow", "created_at", "id"],
                name="durable_run_trouble",
            ),
        ),
        AddIndexLive(
            model_name="signalwaiter",
            index=models.Index(
                condition=models.Q(("watches__isnull", False)), fields=["watches"], name="durable_waiter_watches"
            ),
        ),
        AddIndexLive(
            model_name="webhook",
            index=models.Index(fields=["signal_token"], name="durable_hook_token"),
        ),
        AddIndexLive(
            model_name="webhook",
            index=models.Index(
                condition=models.Q(("revoked_at__isnull", False)), fields=["signal_token"], name="durable_hook_revoked"
            ),
        ),
        AddIndexLive(
            model_name="webhook",
            index=models.Index(
                condition=models.Q(("minted_from__isnull", False)), fields=["minted_from"], name="durable_hook_minted"
            ),
        ),
    ]
