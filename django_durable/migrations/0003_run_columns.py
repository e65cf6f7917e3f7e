from django.db import migrations, models

import django_durable.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_durable", "0002_new_tables"),
    ]

    operations = [
        migrations.AlterModelOptions(
            name="run",
            options={
                "base_manager_name": "objects",
                "permissions": [
                    ("send_signal", "Can send signals and updates"),
                    ("rewind_run", "Can rewind runs"),
                    ("forget_run", "Can forget every run about an object"),
                ],
                "verbose_name": "run",
                "verbose_name_plural": "runs",
            },
        ),
        migrations.AddField(
            model_name="run",
            name="captured",
            field=models.TextField(null=True),
        ),
        migrations.AddField(
            model_name="run",
            name="claimed_at",
            field=django_durable.models.fields.InstantField(null=True),
        ),
        migrations.AddField(
            model_name="run",
            name="excused",
            field=models.CharField(max_length=16, null=True),
        ),
        migrations.AddField(
            model_name="run",
            name="first_generation",
            field=models.CharField(max_length=32, null=True),
        ),
        migrations.AddField(
            model_name="run",
            name="format",
            field=models.SmallIntegerField(db_default=1),
        ),
        migrations.AddField(
            model_name="run",
            name="keeps_queue",
            field=models.BooleanField(db_default=False),
        ),
        migrations.AddField(
            model_name="run",
            name="mended",
            field=django_durable.models.fields.JSONTextField(null=True),
        ),
        migrations.AddField(
            model_name="run",
            name="priority",
            field=models.SmallIntegerField(db_default=0, verbose_name="priority"),
        ),
        migrations.AddField(
            model_name="run",
            name="restart_token",
            field=models.CharField(max_length=255, null=True),
        ),
        migrations.AddField(
            model_name="run",
            name="restartable",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AddField(
            model_name="run",
            name="was_due_at",
            field=django_durable.models.fields.InstantField(null=True),
        ),
    ]
