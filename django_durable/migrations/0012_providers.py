from django.db import migrations, models

import django_durable.models.fields


class Migration(migrations.Migration):
    dependencies = [("django_durable", "0011_repairs")]

    operations = [
        migrations.AddField("webhook", "raw", models.BooleanField(null=True, verbose_name="keeps bodies as they came")),
        migrations.CreateModel(
            name="Delivery",
            fields=[
                ("key", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("received_at", django_durable.models.fields.InstantField(db_index=True)),
            ],
            options={
                "db_table": "durable_deliveries",
                "default_permissions": (),
                "base_manager_name": "objects",
                "abstract": False,
            },
        ),
    ]
