"""Builds pydantic's validator and serializer for an annotation, with added support for Django models."""

from collections.abc import Iterator
from typing import Annotated, Any

from django.core.exceptions import ValidationError
from django.db import router
from django.db.models import Model
from pydantic import ConfigDict, GetPydanticSchema, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import SchemaSerializer, SchemaValidator, core_schema, to_jsonable_python

from django_durable.payloads.references import Reference, RowKey

# pydantic's serializers in these modules write a value as `writer.py` does, or as its annotation reads it back.
_ORDINARY_SERIALIZERS = ("pydantic._internal", "pydantic.networks")
# The keys of a core schema node that hold data, and must not be searched for nested schemas.
_DATA_KEYS = ("default", "metadata", "expected", "members")


class Schema:
    """Validates and serializes the values of one annotation."""

    def __init__(self, annotation: Any, *, has_models: bool = False) -> None:
        """`has_models` says that the annotation contains a Django model, at any depth."""
        if has_models:
            # pydantic takes no config beside a dataclass or a TypedDict, unless that is wrapped.
            wrapped = Annotated[Any, GetPydanticSchema(lambda _, handler: handler.generate_schema(annotation))]
            adapter: TypeAdapter[Any] = TypeAdapter(wrapped, config=ConfigDict(arbitrary_types_allowed=True))
        else:
            adapter = TypeAdapter(annotation)
        adapter.rebuild(raise_errors=True)
        self.core = _with_primary_keys(adapter.core_schema) if has_models else adapter.core_schema
        self.validator = SchemaValidator(self.core) if has_models else adapter.validator
        self._serializer = SchemaSerializer(self.core) if has_models else adapter.serializer
        nodes = list(_nodes_in(self.core))
        self.has_serializers = any(map(_has_custom_serializer, nodes))
        self.has_decimals = any(node.get("type") == "decimal" for node in nodes)
        # The dataclasses, pydantic models and enums that the annotation names.
        self.classes: list[type] = [node["cls"] for node in nodes if node.get("type") in ("dataclass", "model", "enum")]

    def serialize(self, value: Any) -> Any:
        """Return the value as JSON data, with the annotation's own serializers applied."""
        # By field name: an alias may serve one direction only, and the field would come back as its default.
        return self._serializer.to_python(
            value, mode="json", by_alias=False, round_trip=True, warnings=False, fallback=_serialize_unknown
        )

    def json_schema(self) -> Any:
        return GenerateJsonSchema().generate(self.core)


def _serialize_unknown(value: Any) -> Any:
    return value.pk if isinstance(value, Model) else to_jsonable_python(value)


def _nodes_in(schema: Any) -> Iterator[dict[str, Any]]:
    """Yield every node of a pydantic core schema, at any depth."""
    if isinstance(schema, dict):
        is_node = isinstance(schema.get("type"), str)
        if is_node:
            yield schema
        schema = [member for key, member in schema.items() if not (is_node and key in _DATA_KEYS)]
    for member in schema if isinstance(schema, list | tuple) else ():
        yield from _nodes_in(member)


def _has_custom_serializer(node: dict[str, Any]) -> bool:
    """Return whether this node serializes its value differently from how `writer.py` would write it."""
    if node["type"] == "json" or node.get("serialization_exclude") or node.get("serialization_exclude_if"):
        return True
    serialization = node.get("serialization", {})
    if "function" not in serialization:
        return bool(serialization.get("type") == "format")
    module = getattr(serialization["function"], "__module__", None) or ""
    return not module.startswith(_ORDINARY_SERIALIZERS)


def _with_primary_keys(schema: Any) -> Any:
    """Return a copy of the schema in which each Django model also accepts a primary key.

    The management command and the HTTP route can only send a primary key.
    """
    if isinstance(schema, list | tuple):
        return type(schema)(map(_with_primary_keys, schema))
    if not isinstance(schema, dict):
        return schema
    is_node = isinstance(schema.get("type"), str)
    if is_node and schema["type"] == "is-instance" and issubclass(schema["cls"], Model):
        return _instance_or_primary_key(schema)
    return {
        key: member if is_node and key in _DATA_KEYS else _with_primary_keys(member) for key, member in schema.items()
    }


def _instance_or_primary_key(instance_schema: Any) -> Any:
    """Extend the schema of one Django model so that it turns a primary key into a `Reference`."""
    model = instance_schema["cls"]
    if model is Model or model._meta.abstract:
        return instance_schema

    def to_reference(value: Any) -> Any:
        if isinstance(value, model):
            return value
        expected = f"it is neither a {model._meta.label} nor the primary key of one"
        if value is None or isinstance(value, Model | bool | float | dict):
            raise ValueError(expected)
        try:
            return Reference(RowKey(model, router.db_for_write(model), model._meta.pk.to_python(value)))
        except ValidationError:
            raise ValueError(expected) from None

    primary_key_schema = core_schema.union_schema([core_schema.int_schema(), core_schema.str_schema()])
    lax = core_schema.no_info_plain_validator_function(to_reference, json_schema_input_schema=primary_key_schema)
    return core_schema.lax_or_strict_schema(lax, instance_schema)
