from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_durable", "0011_setaside_stamp"),
    ]

    operations = [
        migrations.AddField(
            model_name="run",
            name="suspended_after",
            field=models.BigIntegerField(null=True),
        ),
    ]
