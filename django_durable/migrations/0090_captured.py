from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_durable", "0006_claimed_at")]

    operations = [migrations.AddField("run", "captured", models.TextField(null=True))]
