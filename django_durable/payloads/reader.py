"""Rebuilds a value from its plain JSON and the table of types that `writer.py` made."""

import base64
import dataclasses
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from itertools import chain, repeat
from typing import Any
from uuid import UUID

from django.apps import apps
from django.db import connections
from django.utils.safestring import SafeString
from pydantic import BaseModel, RootModel, TypeAdapter

from django_durable.errors import type_and_message
from django_durable.payloads import stored, zones
from django_durable.payloads.comparison import difference
from django_durable.payloads.references import Reference, RowKey
from django_durable.payloads.storable import Unstorable
from django_durable.payloads.stored import Notes
from django_durable.payloads.type_hints import schema_of_record
from django_durable.payloads.writer import PLAIN

_FROM_TEXT: dict[str, Callable[[Any], Any]] = {
    "decimal": Decimal,
    "uuid": UUID,
    "safe string": SafeString,
    "date": date.fromisoformat,
    "timedelta": TypeAdapter(timedelta).validate_python,
    "bytes": str.encode,
    "base64": base64.b64decode,
}
_TIMES: dict[str, Any] = {"datetime": datetime, "time": time}
_MAPPINGS: dict[str, Callable[[dict[Any, Any]], Any]] = {
    "dict": dict,
    "ordered dict": OrderedDict,
    "counter": Counter,
    "dict of lists": partial(defaultdict, list),
    "dict of counts": partial(defaultdict, int),
    "dict of dicts": partial(defaultdict, dict),
}
# For safety, stored data can instantiate a class only if the class is of the kind that its row says.
_IS_OF_KIND: dict[str, Callable[[type], bool]] = {
    "enum": lambda found: issubclass(found, Enum),
    "dataclass": dataclasses.is_dataclass,
    "pydantic": lambda found: issubclass(found, BaseModel),
    "named tuple": lambda found: issubclass(found, tuple) and hasattr(found, "_fields"),
}
# The kinds of row that name a class, by its module and qualified name.
NAMED_KINDS = tuple(_IS_OF_KIND)


def read(data: Any, notes: Notes, declared: Sequence[type] = ()) -> Any:
    """Rebuild a value from its JSON data and notes, or raise Unstorable. `declared` has its annotation's classes."""
    return _Reader(notes, declared).read(data, len(notes["types"]) - 1)


class _Reader:
    """Rebuilds one value by walking its JSON data and its table of types together."""

    def __init__(self, notes: Notes, declared: Sequence[type]) -> None:
        self._rows = notes["types"]
        self._validates = not notes.get("unchecked")
        self._declared = declared
        self._classes: dict[int, Any] = {}

    def read(self, data: Any, row_number: int) -> Any:
        """Rebuild a part of the value as the type in the given row. Any failure is raised as Unstorable."""
        if row_number == PLAIN:
            return data
        try:
            return self._read(data, row_number)
        except Unstorable:
            raise
        except Exception as error:
            kind, *details = self._rows[row_number]
            name = details[1] if kind in NAMED_KINDS else kind
            reason = type_and_message(error)
            raise Unstorable(f"a {name} that cannot be rebuilt ({reason})", "Correct the value or its class.") from None

    def _read(self, data: Any, row_number: int) -> Any:
        kind, *details = self._rows[row_number]
        if kind in _FROM_TEXT:
            return _FROM_TEXT[kind](data)
        if kind in _TIMES:
            zone, fold = details
            return _TIMES[kind].fromisoformat(data).replace(tzinfo=zones.from_note(zone), fold=fold)
        if kind in _MAPPINGS:
            return _MAPPINGS[kind](self._read_mapping(data, *details))
        if kind == "list":
            return self._read_members(enumerate(data), details[0])
        if kind == "tuple":
            return tuple(self._read_members(enumerate(data), details[0]))
        if kind == "instance":
            return _reference(data, *details)
        module, name, rows, *rest = details
        if row_number not in self._classes:
            self._classes[row_number] = _find_class(kind, module, name, self._declared)
        found = self._classes[row_number]
        if kind == "enum":
            return found(self.read(data, rows))
        if kind == "named tuple":
            return found(*self._read_members(enumerate(data), rows))
        fields = self._read_fields(data, rows)
        return self._pydantic_model(found, fields, *rest) if kind == "pydantic" else self._dataclass(found, fields)

    def _read_members(self, members: Iterable[tuple[Any, Any]], rows: Iterable[int]) -> list[Any]:
        """Rebuild a container's members, given each one's key and data, and the numbers of their rows."""
        values = []
        # A schema's defaults may have been added since the types were noted. Members without a row are plain JSON.
        for (key, data), row_number in zip(members, chain(rows, repeat(PLAIN)), strict=False):
            try:
                values.append(self.read(data, row_number))
            except Unstorable as error:
                error.add_key(key)
                raise
        return values

    def _read_mapping(self, data: dict[str, Any], rows: list[int], keys: list[Any] | None) -> dict[Any, Any]:
        """Rebuild a dict. `keys` has the JSON text and the row of each key, or is None if all keys are strings."""
        typed_keys = data if keys is None else [self.read(stored.loads(text), row) for text, row in keys]
        return dict(zip(typed_keys, self._read_members(data.items(), rows), strict=True))

    def _read_fields(self, data: Any, rows: list[Any] | int) -> Any:
        """Rebuild the fields of a dataclass or a pydantic model.

        `rows` pairs field names with their rows. It is a single row if the record is not stored as a dict of its
        fields.
        """
        if isinstance(rows, int):
            return self.read(data, rows)
        by_name = dict(rows)
        return self._read_mapping(data, [by_name.get(name, PLAIN) for name in data], None)

    def _pydantic_model(self, kind: type[BaseModel], fields: Any, unset: list[str]) -> BaseModel:
        """Build a pydantic model from its fields, and mark the fields in `unset` as not set."""
        if issubclass(kind, RootModel) and not self._validates:
            instance: BaseModel = kind.model_construct(fields)
        elif not self._validates:
            instance = kind.model_construct(set(fields), **fields)
        else:
            # Leave out unset fields that equal their defaults. pydantic does not validate a default, so passing one in
            # could change it, as from 0 to 0.0.
            defaults = {name for name in unset if _is_default(kind, name, fields)}
            given = {name: each for name, each in fields.items() if name not in defaults} if defaults else fields
            instance = kind.model_validate(given, strict=False, by_alias=False, by_name=True)
        instance.model_fields_set.difference_update(unset)
        return instance

    def _dataclass(self, kind: Any, fields: Any) -> Any:
        """Build a dataclass from its fields, through pydantic if validation is on and the class has a schema."""
        schema = schema_of_record(kind) if self._validates else None
        if schema:
            return schema.validator.validate_python(fields, strict=False, by_alias=False, by_name=True)
        known = [field for field in dataclasses.fields(kind) if field.name in fields]
        instance = kind(**{field.name: fields[field.name] for field in known if field.init})
        # Undo any changes by __post_init__, which already ran once before the value was stored.
        for field in known:
            object.__setattr__(instance, field.name, fields[field.name])
        return instance


def _is_default(kind: type[BaseModel], name: str, fields: Any) -> bool:
    """Return whether the named field is present and has exactly its default value."""
    if not (isinstance(fields, dict) and name in fields and name in kind.model_fields):
        return False
    return difference(kind.model_fields[name].default, fields[name]) is None


def _reference(data: Any, label: str, database: str) -> Reference:
    """Return a reference to the model instance whose primary key is `data`. A list is a composite key."""
    try:
        model = apps.get_model(label)
    except LookupError:
        raise Unstorable(f"an instance of the unknown model {label}", "Restore the model.") from None
    if database not in connections:
        raise Unstorable(f"a {label} in the unknown database {database!r}", "Restore that alias in DATABASES.")
    if isinstance(data, list):
        parts: Any = model._meta.pk
        pk = tuple(field.to_python(each) for field, each in zip(parts.fields, data, strict=True))
    else:
        pk = model._meta.pk.to_python(data)
    return Reference(RowKey(model, database, pk))


def _find_class(kind: str, module: str, name: str, declared: Sequence[type]) -> type:
    """Return the class that a row names, or raise Unstorable.

    Only the annotation's classes, their subclasses and modules that are already imported are searched. Nothing is
    imported.
    """
    relatives = list(_with_subclasses(declared))
    candidates = chain(
        (each for each in relatives if (each.__module__, each.__qualname__) == (module, name)),
        [_member_of_module(module, name)],
        # The class may have been moved, so try its bare name last.
        (each for each in relatives if each.__name__ == name.rpartition(".")[2]),
    )
    for found in candidates:
        if isinstance(found, type) and _IS_OF_KIND[kind](found):
            return found
    raise Unstorable(
        f"an instance of the unknown class {module}.{name}",
        "Define the class at the top of a module that the workflow's module imports. "
        "If it was moved or renamed, keep the old name as an alias.",
    )


def _with_subclasses(classes: Iterable[type]) -> Iterator[type]:
    for each in classes:
        yield each
        yield from _with_subclasses(reversed(each.__subclasses__()))


def _member_of_module(module: str, name: str) -> Any:
    """Return the object with this qualified name in a module that is already imported, or None."""
    found = sys.modules.get(module)
    for part in name.split("."):
        # Not getattr(): a module's __getattr__ may import.
        found = getattr(found, "__dict__", {}).get(part)
    return found
