"""Keeps every query on DURABLE["DATABASE"], whatever the project's routers say."""

from typing import Any, TypeVar

from django.db import models

from django_durable import db

M = TypeVar("M", bound=models.Model)


class PinnedQuerySet(models.QuerySet[M]):
    """A queryset that uses DURABLE["DATABASE"] unless `using()` names another database."""

    @property
    def db(self) -> str:
        return self._db or db.alias()  # type: ignore[attr-defined]


class PinnedModel(models.Model):
    """A model that is saved to and deleted from DURABLE["DATABASE"] unless `using` names another database."""

    class Meta:
        abstract = True
        base_manager_name = "objects"

    def save(self, **kwargs: Any) -> None:
        super().save(**{**kwargs, "using": kwargs.get("using") or db.alias()})

    def delete(self, using: Any = None, keep_parents: bool = False) -> tuple[int, dict[str, int]]:
        return super().delete(using or db.alias(), keep_parents)
