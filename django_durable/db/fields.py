"""Model fields that return exactly what was stored, on both databases and under any time zone setting."""

from datetime import date, datetime, time
from typing import TYPE_CHECKING, Any

from django.core.exceptions import FieldError
from django.db import models
from django.db.models import lookups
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
        # Refuse what is no JSON, and then keep the text exactly as it is.
        stored.loads(value)
        return Encoded(value)


class ValueField(JSONTextField):
    """A value that a workflow reads. It loads as plain JSON, and keeps its stored text when it is saved or dumped."""

    def deconstruct(self) -> Any:
        # The column is the same as a JSONTextField's, so migrations need not tell the two fields apart.
        name, _, args, kwargs = super().deconstruct()
        return name, dotted_name(JSONTextField), args, kwargs

    def value_from_object(self, obj: models.Model) -> Any:
        """Return the stored text if the value is unchanged, and otherwise the value itself.

        Loading loses type notes, a long number's digits, and the difference between "null" and NULL. So for a saved
        row this reads the column again.
        """
        value = super().value_from_object(obj)
        if obj._state.adding or isinstance(value, Encoded):
            return value
        row = type(obj)._base_manager.using(obj._state.db).filter(pk=obj.pk)
        text = row.values_list(Cast(self.attname, models.TextField()), flat=True).first()
        is_unchanged = text is not None and stored.loads(text) == value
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

    def get_prep_value(self, value: Any) -> int | None:
        if value is None or type(value) is int:
            return value
        if not isinstance(value, date | str):
            raise TypeError(f"{self.name} is a time, and cannot be compared with {value!r}. Pass a datetime.")
        moment = models.DateTimeField().to_python(value) if isinstance(value, str) else value
        # As for a DateTimeField, a date stands for its midnight.
        return instants.from_datetime(moment if isinstance(moment, datetime) else datetime.combine(moment, time.min))

    def to_python(self, value: Any) -> Any:
        return models.DateTimeField().to_python(value) if isinstance(value, str) else value

    def value_from_object(self, obj: models.Model) -> Any:
        """Return the time as text, for dumpdata. Given a datetime, it would drop the microseconds."""
        moment = self.get_prep_value(super().value_from_object(obj))
        return None if moment is None else instants.to_utc(moment).isoformat()

    def get_lookup(self, lookup_name: str) -> Any:
        """Return a lookup that compares times. Others, such as `startswith`, would look at the integer's digits."""
        return _LOOKUPS.get(lookup_name)


class _ComparesInstants(lookups.Lookup):
    """Refuses an expression that is not stored as an `InstantField` is."""

    def get_prep_lookup(self) -> Any:
        prepared = super().get_prep_lookup()
        for each in prepared if isinstance(prepared, list | tuple) else [prepared]:
            _require_instant(each)
        return prepared


_LOOKUPS: dict[str, Any] = {"isnull": lookups.IsNull}
for _name in "exact", "gt", "gte", "lt", "lte", "in", "range":
    # Each is a name of this module, so that a queryset which uses it can be pickled.
    _class_name = f"Instant{_name.title()}"
    _bases = (_ComparesInstants, Field.get_class_lookups()[_name])
    _LOOKUPS[_name] = globals()[_class_name] = type(_class_name, _bases, {"__module__": __name__})


def _require_instant(expression: Any) -> None:
    """Raise FieldError for a date or a time in the database's own format. SQLite would compare it as text."""
    is_resolved = hasattr(expression, "as_sql") and not isinstance(expression, models.F)
    field = expression.output_field if is_resolved else None
    if isinstance(field, models.DateField | models.TimeField | models.DurationField | models.CharField):
        raise FieldError(
            f"The times of django_durable are stored as integers, and cannot be compared with {expression!r}. "
            "Pass a datetime, such as timezone.now() - timedelta(days=30)."
        )
