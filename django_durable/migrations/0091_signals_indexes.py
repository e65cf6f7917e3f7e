from django.db import migrations, models

from django_durable.db.indexes import AddIndexLive


class Migration(migrations.Migration):
    atomic = False

    dependencies = [("django_durable", "0091_signals")]

    operations = [
        AddIndexLive(
            model_name="bufferedsignal",
            index=models.Index(
                condition=models.Q(("restarts__isnull", False)), fields=["restarts"], name="durable_signal_restarts"
            ),
        ),
        AddIndexLive(
            model_name="signalwaiter",
            index=models.Index(
                condition=models.Q(("watches__isnull", False)), fields=["watches"], name="durable_waiter_watches"
            ),
        ),
    ]
