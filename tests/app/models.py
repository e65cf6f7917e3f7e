from django.db import models


class Mark(models.Model):
    """A side effect that any process can see."""

    key = models.CharField(max_length=255, db_index=True)

    def __str__(self):
        return self.key


class Place(models.Model):
    """It has a column of each common type."""

    name = models.CharField(max_length=50, default="")
    notes = models.TextField(default="")
    seats = models.IntegerField(null=True, default=0)
    rating = models.FloatField(default=0)
    price = models.DecimalField(max_digits=8, decimal_places=2, default=0)
    is_open = models.BooleanField(default=False)
    opened_at = models.DateTimeField(null=True)
    opened_on = models.DateField(null=True)
    wait = models.DurationField(null=True)
    code = models.UUIDField(null=True)
    logo = models.BinaryField(null=True)
    extras = models.JSONField(default=dict)
    mark = models.ForeignKey(Mark, models.SET_NULL, null=True, related_name="+")

    def __str__(self):
        return self.name


class Restaurant(Place):
    cuisine = models.CharField(max_length=50, default="")
