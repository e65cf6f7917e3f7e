from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_durable", "0008_captured")]

    operations = [
        migrations.AddField(model_name="webhook", name="minted_from", field=models.CharField(max_length=255, null=True))
    ]
