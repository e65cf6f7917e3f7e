from django.db import migrations, models

import django_durable.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_durable", "0005_approval_columns"),
    ]

    operations = [
        migrations.AddField(
            model_name="bufferedsignal",
            name="expires_at",
            field=django_durable.models.fields.InstantField(null=True, verbose_name="expires"),
        ),
        migrations.AddField(
            model_name="bufferedsignal",
            name="place",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="bufferedsignal",
            name="restart_with",
            field=models.TextField(null=True),
        ),
        migrations.AddField(
            model_name="bufferedsignal",
            name="restarts",
            field=models.CharField(max_length=255, null=True),
        ),
        migrations.AddField(
            model_name="bufferedsignal",
            name="topic",
            field=models.CharField(max_length=255, null=True),
        ),
    ]
