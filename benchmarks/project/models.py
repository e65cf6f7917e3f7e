from django.db import models


class Row(models.Model):
    """What a step of the `timeouts` workload inserts, and what a step of `orm` reads."""

    value = models.IntegerField()

    def __str__(self) -> str:
        return str(self.value)
