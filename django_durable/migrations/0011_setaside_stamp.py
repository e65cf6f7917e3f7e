from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_durable", "0010_checkpoint_stamp"),
    ]

    operations = [
        migrations.AddField(
            model_name="setaside",
            name="stamp",
            field=models.TextField(null=True),
        ),
    ]
