from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_durable", "0012_run_suspended_after"),
    ]

    operations = [
        migrations.AddField(
            model_name="run",
            name="cause_position",
            field=models.IntegerField(null=True),
        ),
    ]
