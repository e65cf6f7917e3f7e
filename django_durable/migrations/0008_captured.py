from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_durable", "0007_schedules")]

    operations = [migrations.AddField("run", "captured", models.TextField(null=True))]
