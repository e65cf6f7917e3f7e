from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_durable", "0009_indexes"),
    ]

    operations = [
        migrations.AddField(
            model_name="checkpoint",
            name="stamp",
            field=models.TextField(null=True),
        ),
    ]
