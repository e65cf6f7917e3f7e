"""Model fields that return exactly what was stored, on both databases and under any time zone setting."""

import json
from datetime import datetime
from typing import TYPE_CHECKING, Any

from django.db import models
from django.db.models.functions import Cast

from django_durable import instants
from django_durable.errors import dotted_name
from django_durable.payloads import Encoded, dumps, stored

if TYPE_CHECKING:
    Field = models.Field[Any, Any]
else:
    Field = models.Field


class JSONTextField(Field):
    """ASCII JSON in a text column. jsonb would reorder keys, refuse NUL and rewrite numbers."""

    empty_strings_allowed = False

    def get_internal_type(self) -> str:
        return "TextField"

    def from_db_value(self, value: str | None, expression: Any, connection: Any) -> Any:
        return None if value is None else stored.loads(value)

    def get_prep_value(self, value: Any) -> str | None:
        if value is None:
            return None
        return str(value if isinstance(value, Encoded) else dumps(value))

    # `value_to_string` and `to_python` are for dumpdata and loaddata, which pass None and numbers through unchanged.
    def value_to_string(self, obj: models.Model) -> str:
        return str(self.get_prep_value(self.value_from_object(obj)) or "null")

    def to_python(self, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return Encoded(value) if stored.has_notes(value) else json.loads(value)


class ValueField(JSONTextField):
    """A value that a workflow reads. It loads as plain JSON, and keeps its type notes when it is saved or dumped."""

    def deconstruct(self) -> Any:
        # The column is the same as a JSONTextField's, so migrations need not tell the two fields apart.
        name, _, args, kwargs = super().deconstruct()
        return name, dotted_name(JSONTextField), args, kwargs

    def value_from_object(self, obj: models.Model) -> Any:
        """Return the stored text with its type notes if the value is unchanged, and otherwise the value itself.

        Loading drops the notes, so for a saved row this reads the column again.
        """
        value = super().value_from_object(obj)
        if obj._state.adding or isinstance(value, Encoded):
            return value
        row = type(obj)._base_manager.using(obj._state.db).filter(pk=obj.pk)
        text = row.values_list(Cast(self.attname, models.TextField()), flat=True).first()
        is_unchanged = text is not None and stored.has_notes(text) and stored.loads(text) == value
        return Encoded(text) if is_unchanged else value

    def pre_save(self, model_instance: models.Model, add: bool) -> Any:
        return self.value_from_object(model_instance)


class InstantField(Field):
    """A datetime that is stored as microseconds since the epoch, since with USE_TZ off local times can be ambiguous."""

    empty_strings_allowed = False

    def get_internal_type(self) -> str:
        return "BigIntegerField"

    def from_db_value(self, value: int | None, expression: Any, connection: Any) -> datetime | None:
        return None if value is None else instants.to_datetime(value)

    def get_prep_value(self, value: Any) -> Any:
        value = self.to_python(value)
        return instants.from_datetime(value) if isinstance(value, datetime) else value

    def to_python(self, value: Any) -> Any:
        return models.DateTimeField().to_python(value) if isinstance(value, str) else value
