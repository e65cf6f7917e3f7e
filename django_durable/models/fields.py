"""Columns that give back exactly what was put in, on both databases and under any time zone setting."""

import json
from datetime import datetime
from typing import TYPE_CHECKING, Any

from django.db import models

from django_durable import instants
from django_durable.payloads import Encoded, dumps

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
        return None if value is None else json.loads(value)

    def get_prep_value(self, value: Any) -> str | None:
        if value is None:
            return None
        return str(value if isinstance(value, Encoded) else dumps(value))

    # These two are for dumpdata and loaddata, which pass None and numbers through as they are.
    def value_to_string(self, obj: models.Model) -> str:
        return str(dumps(self.value_from_object(obj)))

    def to_python(self, value: Any) -> Any:
        return json.loads(value) if isinstance(value, str) else value


class InstantField(Field):
    """A datetime, stored as microseconds since the epoch. With USE_TZ off, a local time can be ambiguous."""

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
