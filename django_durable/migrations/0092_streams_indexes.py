from django.db import migrations, models

from django_durable.db.indexes import AddIndexLive


class Migration(migrations.Migration):
    atomic = False
    dependencies = [("django_durable", "0092_streams")]

    operations = [
        AddIndexLive(
            model_name="checkpoint",
            index=models.Index(
                condition=models.Q(("kind", "map")), fields=["run", "position"], name="durable_checkpoint_maps"
            ),
        ),
    ]
