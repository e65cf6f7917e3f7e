from django.db import migrations, models

from django_durable.db.indexes import AddIndexLive


class Migration(migrations.Migration):
    atomic = False
    dependencies = [("django_durable", "0013_overview")]

    operations = [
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
    ]
