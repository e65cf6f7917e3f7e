from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_durable", "0007_signalwaiter_columns"),
    ]

    operations = [
        migrations.AddField(
            model_name="webhook",
            name="minted_from",
            field=models.CharField(max_length=255, null=True),
        ),
        migrations.AddField(
            model_name="webhook",
            name="raw",
            field=models.BooleanField(null=True, verbose_name="keeps bodies as they came"),
        ),
    ]
