from django.db import models


class Mark(models.Model):
    """A side effect that any process can see."""

    key = models.CharField(max_length=255, db_index=True)

    def __str__(self):
        return self.key
