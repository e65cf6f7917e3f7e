from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_durable", "0002_formats_and_branches")]

    operations = [
        migrations.AddField(model_name="run", name="keeps_queue", field=models.BooleanField(db_default=False)),
        migrations.AddField(
            model_name="run", name="priority", field=models.SmallIntegerField(db_default=0, verbose_name="priority")
        ),
    ]
