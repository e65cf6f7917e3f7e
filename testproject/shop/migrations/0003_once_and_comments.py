import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("shop", "0002_tenants"),
    ]

    operations = [
        migrations.AddField(
            model_name="expense",
            name="comment",
            field=models.TextField(blank=True, editable=False, verbose_name="approver's comment"),
        ),
        migrations.AddField(
            model_name="expense",
            name="key",
            field=models.UUIDField(editable=False, null=True, unique=True),
        ),
        migrations.AddField(
            model_name="order",
            name="key",
            field=models.UUIDField(editable=False, null=True, unique=True),
        ),
        migrations.AddField(
            model_name="subscription",
            name="key",
            field=models.UUIDField(editable=False, null=True, unique=True),
        ),
        migrations.AlterField(
            model_name="payment",
            name="order",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="payments", to="shop.order"
            ),
        ),
    ]
