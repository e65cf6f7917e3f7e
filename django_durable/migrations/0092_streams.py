import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_durable", "0090_votes"),
    ]

    operations = [
        migrations.AddField("run", "first_generation", models.CharField(max_length=32, null=True)),
        migrations.CreateModel(
            name="ChunkBatch",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("run_began", models.BigIntegerField()),
                ("step", models.CharField(max_length=32)),
                ("name", models.CharField(max_length=255)),
                ("path", models.TextField()),
                ("number", models.IntegerField()),
                ("kind", models.CharField(max_length=8)),
                ("data", models.TextField()),
                ("total", models.BigIntegerField()),
                ("ends_history", models.BooleanField(default=False)),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="django_durable.run",
                    ),
                ),
            ],
            options={
                "db_table": "durable_chunks",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [models.Index(fields=["run", "id"], name="durable_chunk_run")],
                "constraints": [models.UniqueConstraint(fields=("step", "number"), name="durable_chunk_number")],
            },
        ),
    ]
