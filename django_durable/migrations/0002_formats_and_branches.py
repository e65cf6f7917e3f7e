from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_durable", "0001_initial")]

    operations = [
        # With a default in the database, PostgreSQL rewrites nothing, and processes that do not know the column
        # go on starting runs of format 1.
        migrations.AddField(model_name="run", name="format", field=models.SmallIntegerField(db_default=1)),
        migrations.AddField(model_name="checkpoint", name="path", field=models.TextField(null=True)),
        migrations.AddField(model_name="checkpoint", name="seen", field=models.BigIntegerField(null=True)),
        migrations.AddField(model_name="signalwaiter", name="in_branch", field=models.BooleanField(db_default=False)),
    ]
