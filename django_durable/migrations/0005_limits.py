from django.db import migrations, models

import django_durable.models.turn


class Migration(migrations.Migration):
    dependencies = [
        ("django_durable", "0004_lanes"),
    ]

    operations = [
        migrations.CreateModel(
            name="Turn",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("line", models.BigIntegerField()),
                ("name", models.CharField(max_length=255)),
                ("key", models.CharField(max_length=255)),
                ("concurrency", models.IntegerField(null=True)),
                ("rate", models.IntegerField(null=True)),
                ("period", models.BigIntegerField(null=True)),
                ("call", models.TextField()),
                ("priority", models.SmallIntegerField()),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("waiting", "Waiting"),
                            ("admitted", "Admitted"),
                            ("taken", "Taken"),
                            ("spent", "Spent"),
                            ("pause", "Pause"),
                        ],
                        max_length=16,
                    ),
                ),
                ("lease", models.CharField(max_length=32, null=True)),
                ("expires_at", models.BigIntegerField(null=True)),
                ("counts_until", models.BigIntegerField(null=True)),
                ("look_at", models.BigIntegerField(null=True)),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django_durable.models.turn.leave_for_admission,
                        related_name="+",
                        to="django_durable.run",
                    ),
                ),
            ],
            options={
                "db_table": "durable_turns",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(fields=["line", "state", "-priority", "id"], name="durable_turn_order"),
                    models.Index(fields=["run"], name="durable_turn_run"),
                    models.Index(
                        condition=models.Q(("counts_until__isnull", False)),
                        fields=["line", "counts_until"],
                        name="durable_turn_counted",
                    ),
                    models.Index(
                        condition=models.Q(("look_at__isnull", False)), fields=["look_at"], name="durable_turn_look"
                    ),
                ],
            },
        ),
    ]
