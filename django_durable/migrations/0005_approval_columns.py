from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_durable", "0004_checkpoint_columns"),
    ]

    operations = [
        migrations.AddField(
            model_name="approval",
            name="in_favour",
            field=models.SmallIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="approval",
            name="quorum",
            field=models.SmallIntegerField(db_default=1, verbose_name="quorum"),
        ),
    ]
