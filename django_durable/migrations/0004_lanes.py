from django.db import migrations, models
from django.db.models.functions import Coalesce
from django.db.models.lookups import GreaterThanOrEqual

from django_durable.db.indexes import AddIndexLive

DUE = Coalesce("due_at", -1, output_field=models.BigIntegerField())


class Migration(migrations.Migration):
    atomic = False
    dependencies = [("django_durable", "0003_priorities")]

    operations = [
        AddIndexLive(
            model_name="run",
            index=models.Index(
                *("queue", "workflow", "version", "format", "priority", DUE),
                condition=models.Q(GreaterThanOrEqual(DUE, 0)),
                name="durable_run_lane",
            ),
        ),
    ]
