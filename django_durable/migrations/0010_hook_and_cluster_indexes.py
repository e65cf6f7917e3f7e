from django.db import migrations, models
from django.db.models import Q

from django_durable.db.indexes import AddIndexLive


class Migration(migrations.Migration):
    atomic = False
    dependencies = [("django_durable", "0009_minted_from")]

    operations = [
        AddIndexLive("webhook", models.Index(name="durable_hook_token", fields=["signal_token"])),
        AddIndexLive(
            "webhook",
            models.Index(name="durable_hook_revoked", fields=["signal_token"], condition=Q(revoked_at__isnull=False)),
        ),
        AddIndexLive(
            "webhook",
            models.Index(name="durable_hook_minted", fields=["minted_from"], condition=Q(minted_from__isnull=False)),
        ),
        AddIndexLive(
            "checkpoint",
            models.Index(
                name="durable_checkpoint_dispatched", fields=["run"], condition=Q(status="waiting", token__isnull=False)
            ),
        ),
    ]
