from django.db import migrations

import django_durable.models.fields


class Migration(migrations.Migration):
    dependencies = [("django_durable", "0005_limits")]

    operations = [
        migrations.AddField(
            model_name="run",
            name="claimed_at",
            field=django_durable.models.fields.InstantField(null=True),
        ),
    ]
