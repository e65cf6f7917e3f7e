"""`Codec`, which encodes and decodes the values of one annotation and checks that each survives the round trip."""

import json
from contextlib import suppress
from datetime import datetime, time
from typing import Any

from django.db.models import Model
from django.utils.functional import cached_property
from pydantic import BaseModel, ValidationError

from django_durable.errors import PayloadError, UnreadablePayloadError, clipped, message_of
from django_durable.payloads import long_numbers, reader, stored
from django_durable.payloads.comparison import Pair, changed_record, difference, pairs, swapped_class
from django_durable.payloads.schemas import Schema
from django_durable.payloads.storable import USE_KNOWN_TYPES, Unstorable, at, refusing
from django_durable.payloads.stored import Encoded, Notes
from django_durable.payloads.writer import Writer

_SCALARS = (str, int, bool, type(None))
_FAST_PATH_LENGTH = 10_000


class Codec:
    """Converts the values of one annotation to stored text and back. Without a schema, the codec is untyped.

    A value that fits the annotation comes back as it went in. A value that does not, such as text for a Decimal, is
    converted by the annotation once, and the converted value is stored.

    The `what` argument of the methods names the value in an error, as in "The input of workflow x".
    """

    def __init__(self, schema: Schema | None = None, name: str = "") -> None:
        self._schema = schema
        self._name = name

    @property
    def is_typed(self) -> bool:
        return self._schema is not None

    @cached_property
    def json_only(self) -> "Codec":
        """The codec for runs of formats 1 and 2."""
        return _JsonOnlyCodec(self._schema, self._name)

    def outline(self) -> tuple[str, Any]:
        """Return the annotation's name and its JSON Schema, or {} if it has none, to guide a person typing a value."""
        with suppress(Exception):
            return self._name, self._schema.json_schema() if self._schema else {}
        return self._name, {}

    # Storing.

    def encode(self, value: Any, what: str) -> Encoded:
        """Return the text to store. Raise PayloadError unless decoding the text gives the value back."""
        if type(value) in _SCALARS:
            scalar_text = self._encode_scalar(value)
            if scalar_text:
                return scalar_text
        written = self._write(value, what)
        # Even plain JSON is checked if it has surrogates, because decoding joins two lone ones into one character.
        needs_round_trip = self._schema or written.has_unknown_class or written.has_types or "\\ud" in written.json
        if not needs_round_trip:
            return written.json
        try:
            return self._exact_text(value, written, what)
        except PayloadError:
            if self._schema is None:
                raise
            text = self._converted_text(value, written, what)
            if text is None:
                raise
        return text

    def _encode_scalar(self, value: Any) -> Encoded | None:
        """Encode a scalar by the fast path. Return None to leave the value, or its error, to the general path."""
        if (self._schema and self._schema.has_serializers) or (type(value) is str and len(value) > _FAST_PATH_LENGTH):
            return None
        try:
            text = stored.dumps(value)
            restored = self.decode(text, "")
        except (ValueError, PayloadError):
            return None
        return text if type(restored) is type(value) and restored == value else None

    def _write(self, value: Any, what: str) -> Writer:
        with refusing(what):
            return Writer(value, self._schema)

    def _exact_text(self, value: Any, written: Writer, what: str) -> Encoded:
        """Return text that decodes to exactly this value, or raise PayloadError.

        The candidates are, in order: the JSON with its type notes, the JSON alone, and the JSON with notes that turn
        off the validation of dataclasses and pydantic models.
        """
        with refusing(what):
            text = written.text()
        problem = self._round_trip_error(text, value, what)
        if not written.has_types:
            annotation_suffices = False
        elif problem or written.has_type(*reader.NAMED_KINDS):
            annotation_suffices = self.is_typed and not self._round_trip_error(written.json, value, what)
        else:
            return text
        if problem is None:
            return stored.with_notes(text, annotation_suffices=True) if annotation_suffices else text
        if annotation_suffices:
            return written.json
        unchecked = stored.with_notes(text, unchecked=True)
        if written.has_type("dataclass", "pydantic") and not self._round_trip_error(unchecked, value, what):
            return unchecked
        raise problem

    def _round_trip_error(self, text: str, value: Any, what: str) -> PayloadError | None:
        """Return the error to raise if the text does not decode to the value, or None if it does."""
        try:
            found = difference(value, self._decode(text, what))
        except Unstorable as error:
            return error.in_words(what)
        except PayloadError as error:
            return error
        return found and self._change_error(found, what)

    def _converted_text(self, value: Any, written: Writer, what: str) -> Encoded | None:
        """Convert the value with the annotation and encode the result.

        Return None if the conversion changes nothing, or if it would lose data.
        """
        assert self._schema
        text = written.text()
        try:
            if self._schema.has_serializers:
                raise ValueError("Its validators expect what its serializers write.")
            converted = self._schema.validator.validate_python(value, by_name=True)
        except Exception:
            try:
                converted = self._decode(text, what)
            except Unstorable:
                return None
            if written.has_unknown_class or changed_record(value, converted):
                return None
        if not difference(value, converted):
            return None
        try:
            # Validation may have filled in defaults, such as a fresh UUID, that a replay must find again.
            return self._exact_text(converted, self._write(converted, what), what)
        except PayloadError:
            # The converted value changes when it is validated again, so a validator is not idempotent. Store the
            # original text, provided that decoding it gives the converted value.
            if self._round_trip_error(text, converted, what):
                raise
        return text

    def _change_error(self, found: Pair, what: str) -> PayloadError:
        """Return an error that says which part of the value would come back different, and what to do about it."""
        _, original, restored = found
        kind = type(original).__name__
        if isinstance(original, datetime | time) and type(restored) in (type(original), str):
            change = f"a {kind}{at(found.path)} that would lose its time zone. Give it a zone from zoneinfo."
        elif type(original) is not type(restored):
            remedy = "Correct the annotation, or convert the value." if self._schema else USE_KNOWN_TYPES
            change = (
                f"a value of type {kind}{at(found.path)} that would come back as {type(restored).__name__}. {remedy}"
            )
        else:
            change = (
                f"a value{at(found.path)} that would not come back equal. "
                "Make it an ordinary field, which its serializers and validators leave as it is."
            )
        return PayloadError(f"{what} has {change}")

    # Reading.

    def decode(self, text: str, what: str) -> Any:
        """Return the value of stored text.

        Raise PayloadError if it does not fit the annotation, and UnreadablePayloadError if it needs code that is gone.
        """
        if "\n" not in text:
            if self._schema is None:
                return stored.loads(text)
            if not self._schema.has_decimals:
                try:
                    return self._schema.validator.validate_json(text, by_name=True)
                except Exception:
                    pass  # The general path below tries again, and builds the error message.
        try:
            return self._decode(text, what)
        except Unstorable as error:
            raise UnreadablePayloadError(f"{what} has {error.found}{at(error.path)}. {error.remedy}") from None

    def _notes_of(self, text: str) -> Notes:
        return stored.notes_of(text)

    def _decode(self, text: str, what: str) -> Any:
        """Decode by the general path, which applies the type notes. Raise Unstorable if a part cannot be rebuilt."""
        notes = self._notes_of(text)
        if self._schema is None:
            return reader.read(stored.loads(text), notes) if "types" in notes else stored.loads(text)
        try:
            value = _validate(self._schema, stored.json_of(text), notes)
        except Unstorable:
            raise
        except ValidationError as error:
            problems = "; ".join(
                ": ".join(filter(None, [".".join(map(str, each["loc"])), each["msg"]]))
                for each in error.errors(include_url=False)[:5]
            )
        except Exception as error:
            problems = f"{type(error).__name__}: {message_of(error)}"
        else:
            _mark_unset(value, notes.get("unset", ()))
            return value
        raise PayloadError(
            f"{what} does not fit {self._name}: {problems}. The value is {clipped(stored.json_of(text), 200)}. "
            "Correct the value or the annotation."
        )

    def with_defaults(self, text: str) -> str:
        """Return a sender's stored value with the schema's defaults filled in.

        Storing the result gives every replay the same defaults, even one such as a fresh UUID.
        """
        if self._schema is None:
            return text
        with suppress(PayloadError):
            restored = self.decode(text, "")
            sent = stored.loads(text)
            merged = _merged(sent, stored.loads(self._write(restored, "").json))
            if merged == sent:
                return text
            notes = self._notes_of(text)
            unset = _unset_in(restored)
            if unset:
                notes["unset"] = unset
            filled = stored.with_notes(stored.dumps(merged), **notes)
            # A field that was sent under its alias is in `merged` twice, which a model may refuse.
            return self.encode(restored, "") if self._differs(filled, restored) else filled
        return text

    def _differs(self, text: str, value: Any) -> bool:
        return self._round_trip_error(text, value, "") is not None


class _JsonOnlyCodec(Codec):
    """The codec for runs of formats 1 and 2, which get a value's JSON form read through its annotation.

    Those formats could not hold a model instance, so a value that contains one keeps its types, as in later formats.
    """

    def encode(self, value: Any, what: str) -> Encoded:
        written = self._write(value, what)
        if written.has_type("instance"):
            return super().encode(value, what)
        if self._schema is None:
            return written.json
        restored = self.decode(written.json, what)
        swapped = swapped_class(value, restored)
        if swapped:
            raise self._change_error(swapped, what)
        for text in (self._write(restored, what).json, written.json):
            if not self._differs(text, restored):
                return text
        raise PayloadError(
            f"{what} changes each time it is read as {self._name}, so a replay would see another value. "
            "Make its validators, defaults and __post_init__ leave a stored value as it is."
        )

    def _notes_of(self, text: str) -> Notes:
        notes = stored.notes_of(text)
        return notes if _has_instances(notes) else {}

    def _differs(self, text: str, value: Any) -> bool:
        try:
            return difference(value, self.decode(text, ""), loosely=True) is not None
        except PayloadError:
            return True


UNTYPED = Codec()


def _has_instances(notes: Notes) -> bool:
    return any(row[0] == "instance" for row in notes.get("types", ()))


def _validate(schema: Schema, text: str, notes: Notes) -> Any:
    """Rebuild a value from its JSON and its type notes, and validate it against the schema."""
    if "types" not in notes:
        return _validate_json(schema, text)
    try:
        exact = reader.read(stored.loads(text), notes, schema.classes)
    except Unstorable:
        if notes.get("annotation_suffices"):
            return _validate_json(schema, text)
        raise
    try:
        validated = schema.validator.validate_python(exact, by_name=True)
    except ValidationError as error:
        # Retry with the rejected parts in JSON form, which may fit: a UUID is no `str`, but its JSON form is.
        rejected_ids = {id(each["input"]) for each in error.errors()}
        return schema.validator.validate_python(_with_json_for(rejected_ids, exact), strict=False, by_name=True)
    # pydantic turns an instance of a subclass, such as a member of TextChoices, into the annotated class. Keep the
    # exact value if validation changed nothing else.
    return validated if difference(exact, validated, loosely=True) else exact


def _validate_json(schema: Schema, text: str) -> Any:
    """Validate plain JSON text against the schema, and return the value."""
    # pydantic's JSON reader parses every fraction as a float, which would lose a long number's digits.
    if schema.has_decimals and long_numbers.are_in(text):
        data = json.loads(text, parse_float=long_numbers.read_number)
        return schema.validator.validate_python(data, strict=False, by_name=True)
    try:
        return schema.validator.validate_json(text, by_name=True)
    except ValidationError as error:
        if error.errors()[0]["type"] != "json_invalid":
            raise
    # pydantic's JSON reader refuses lone surrogates. It is tried first because only it can fill a strict model.
    return schema.validator.validate_python(json.loads(text), strict=False, by_name=True)


def _with_json_for(rejected_ids: set[int], value: Any) -> Any:
    """Return a copy in which the objects with these ids are plain JSON."""
    # Keep a model instance: its bare primary key would be taken for a row of whichever model is annotated.
    if isinstance(value, Model):
        return value
    if type(value) in (list, tuple):
        return type(value)(_with_json_for(rejected_ids, each) for each in value)
    if type(value) is dict:
        return {_with_json_for(rejected_ids, key): _with_json_for(rejected_ids, each) for key, each in value.items()}
    if id(value) not in rejected_ids:
        return value
    written = Writer(value)
    return value if written.has_type("instance") else stored.loads(written.json)


def _merged(sent: Any, filled: Any) -> Any:
    """Return `sent` with the dict keys that only `filled` has added to it, at any depth."""
    if isinstance(sent, dict) and isinstance(filled, dict):
        added = {key: member for key, member in filled.items() if key not in sent}
        return {key: _merged(member, filled.get(key)) for key, member in sent.items()} | added
    if isinstance(sent, list) and isinstance(filled, list) and len(sent) == len(filled):
        return list(map(_merged, sent, filled))
    return sent


def _unset_in(value: Any) -> list[tuple[list[str], list[str]]]:
    """Return the path of each pydantic model in the value that has unset fields, with the names of those fields."""
    found = []
    for keys, part, _ in pairs(value, value):
        if isinstance(part, BaseModel):
            unset = [name for name in type(part).model_fields if name not in part.model_fields_set]
            if unset:
                found.append((list(map(str, keys)), unset))
    return found


def _mark_unset(value: Any, unset: Any) -> None:
    """Mark the fields that `_unset_in` recorded as unset again, in the value's pydantic models."""
    if not unset:
        return
    by_keys = {tuple(keys): names for keys, names in unset}
    for keys, part, _ in pairs(value, value):
        if isinstance(part, BaseModel):
            part.model_fields_set.difference_update(by_keys.get(tuple(map(str, keys)), ()))
