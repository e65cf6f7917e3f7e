from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_durable", "0006_bufferedsignal_columns"),
    ]

    operations = [
        migrations.AddField(
            model_name="signalwaiter",
            name="in_branch",
            field=models.BooleanField(db_default=False),
        ),
        migrations.AddField(
            model_name="signalwaiter",
            name="watches",
            field=models.CharField(max_length=255, null=True),
        ),
    ]
