"""What workflow code holds in place of a model instance.

A reference knows its model, database and primary key. Anything else takes a query, which the guard stops in workflow
code. In a step, the reference stands for the row that the attempt has loaded.
"""

import copy
import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import MethodType
from typing import Any, NamedTuple

from django.db import router
from django.db.models import FileField, Model
from django.db.models.base import ModelState

from django_durable import waiting
from django_durable.errors import ConfigError

_MISSING = object()


class RowKey(NamedTuple):
    """Identifies one row of a user's model."""

    model: type[Model]
    database: str
    pk: Any


class LoadedRows(dict[RowKey, Model]):
    """The rows that one attempt of a step has loaded."""

    def __init__(self) -> None:
        self._as_loaded: dict[RowKey, dict[str, Any]] = {}

    def load(self, keys: Iterable[RowKey]) -> None:
        """Fetch the rows, and remember their field values so that changes can be detected. Missing rows are skipped."""
        for key, row in _fetch(keys).items():
            self[key] = row
            self._as_loaded[key] = _values_of(row)

    def unsaved_fields(self) -> list[str]:
        """Describe each field that the step changed but did not save, as a phrase for an error message.

        A field counts as unsaved if the database still has the value that was loaded.
        """
        changed = {key: fields for key, row in self.items() if (fields := self._changed_in(key, row))}
        if not changed:
            return []
        return [
            f"the {name} of {key.model._meta.label} {key.pk}, without saving it,"
            for key, stored in waiting.call_blocking(_fetch, changed).items()
            for name in changed[key]
            if name not in self._changed_in(key, stored)
        ]

    def _changed_in(self, key: RowKey, row: Model) -> list[str]:
        """Return the names of the fields in which `row` differs from the values that were loaded."""
        before = self._as_loaded[key]
        # The step has deleted the row, or saved the instance as another.
        if row.pk != key.pk:
            return []
        return [name for name, value in _values_of(row).items() if name in before and value != before[name]]


def _values_of(row: Model) -> dict[str, Any]:
    """Return the fields that are loaded, in the form in which they would be saved."""
    values = {}
    for field in row._meta.concrete_fields:
        if field.attname in vars(row):
            value = vars(row)[field.attname]
            values[field.attname] = copy.deepcopy(value) if type(value) in (list, dict) else _normalized(field, value)
    return values


def _normalized(field: Any, value: Any) -> Any:
    """Convert a value to its field's type, so that "5" in an integer field does not count as a change from 5."""
    try:
        return str(value or "") if isinstance(field, FileField) else field.to_python(value)
    except Exception:
        return value


# The rows that the current attempt of a step has loaded. None outside a step.
_loaded_rows: ContextVar[LoadedRows | None] = ContextVar("django_durable.loaded_rows", default=None)


class Reference:
    """Stands for a saved model instance. It passes `isinstance()` for its model, and equals the instance."""

    __slots__ = ("_row_key",)
    _row_key: RowKey

    def __init__(self, key: RowKey) -> None:
        object.__setattr__(self, "_row_key", key)

    @property  # type: ignore[misc]
    def __class__(self) -> type[Model]:  # type: ignore[override]
        return self._row_key.model

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        return vars(row_for(self))

    def __getattr__(self, name: str) -> Any:
        """Return an attribute of the row, without a query if it is the primary key, a method or a class constant."""
        key = self._row_key
        loaded = _loaded_rows.get()
        if loaded is not None and key in loaded:
            return getattr(loaded[key], name)
        if name in _names_of_primary_key(key.model):
            return key.pk
        if name == "_state":
            return _state_in(key.database)
        declared = inspect.getattr_static(key.model, name, _MISSING)
        if declared is _MISSING and loaded is None:
            raise AttributeError(f"{key.model.__name__!r} object has no attribute {name!r}")
        if inspect.isfunction(declared) and loaded is None:
            # Bind the method to the reference, so that `ctx.step(order.ship)` works without a query, and so does a
            # method that needs only the primary key.
            return MethodType(declared, self)
        is_constant = declared is not _MISSING and not hasattr(type(declared), "__get__")
        return declared if is_constant else getattr(row_for(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        row = row_for(self)
        if _loaded_rows.get() is None:
            raise ConfigError(f"The {name} of {self!r} was set outside a step. Set it in a step, and save it there.")
        setattr(row, name, value)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Model):
            return NotImplemented
        key = self._row_key
        return bool(key.model._meta.concrete_model == other._meta.concrete_model and key.pk == other.pk)

    def __hash__(self) -> int:
        return hash(self._row_key.pk)

    def __repr__(self) -> str:
        return f"<{self._row_key.model._meta.label} {self._row_key.pk}>"

    def __str__(self) -> str:
        return str(self._row_key.model.__str__(self))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Reference, (self._row_key,)

    def __deepcopy__(self, memo: Any) -> "Reference":
        return self


def _names_of_primary_key(model: type[Model]) -> set[str]:
    """Return the attribute names of the model's primary key, including those that it has in parent models."""
    field: Any = model._meta.pk
    names = {"pk", field.attname}
    while field.remote_field and field.remote_field.parent_link:
        field = field.target_field
        names.add(field.attname)
    return names


def _state_in(database: str) -> ModelState:
    """Return the `_state` of an instance that is saved in this database."""
    state = ModelState()
    state.db = database
    state.adding = False
    return state


def key_of(instance: Any) -> RowKey:
    """Return the key of a reference or a saved model instance."""
    if type(instance) is Reference:
        return instance._row_key
    model = instance.__class__
    # Use the database for writes, because a replica may not have the instance's latest changes yet.
    return RowKey(model, router.db_for_write(model, instance=instance), model._meta.pk.to_python(instance.pk))


def row_for(reference: Reference) -> Model:
    """Return the row, which is loaded only once in each attempt. Raise the model's DoesNotExist if it is gone."""
    key = reference._row_key
    loaded = _loaded_rows.get()
    if loaded is None:
        loaded = LoadedRows()
    if key not in loaded:
        loaded.load([key])
    if key not in loaded:
        missing = f"{key.model._meta.label} {key.pk} does not exist. It was deleted after the run was given it."
        raise key.model.DoesNotExist(missing)  # type: ignore[attr-defined]
    return loaded[key]


@contextmanager
def rows_loaded(references: Iterable[Reference]) -> Iterator[LoadedRows]:
    """Make references stand for loaded rows during one attempt of a step.

    The rows of the given references are loaded at once, and any others when they are first used.
    """
    loaded = LoadedRows()
    keys = [each._row_key for each in references]
    if keys:
        waiting.call_blocking(loaded.load, keys)
    token = _loaded_rows.set(loaded)
    try:
        yield loaded
    finally:
        _loaded_rows.reset(token)


def _fetch(keys: Iterable[RowKey]) -> dict[RowKey, Model]:
    """Load the rows that still exist, in bulk for each model and database."""
    pks_by_table = defaultdict(set)
    for model, database, pk in keys:
        pks_by_table[model, database].add(pk)
    return {
        RowKey(model, database, pk): row
        for (model, database), pks in pks_by_table.items()
        for pk, row in model._base_manager.using(database).in_bulk(pks).items()
    }
