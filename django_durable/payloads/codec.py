"""pydantic converts types; the standard json module writes the text, since only it keeps every string."""

import json
from contextlib import suppress
from typing import Any, NoReturn

from pydantic import ConfigDict, TypeAdapter, ValidationError

from django_durable import limits
from django_durable.errors import PayloadError, PayloadTooLargeError, clipped, message_of
from django_durable.payloads import digits
from django_durable.payloads.comparison import is_same, lost_field, swapped_classes
from django_durable.payloads.storable import TOO_DEEP, TOO_LARGE, Survey, Unstorable


class Encoded(str):
    """JSON text, ready for a column."""

    __slots__ = ()


_write = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode
# Stored text has no space around it, and the search for any is half of what json.loads() costs a replay.
_read = json.JSONDecoder().raw_decode
_BINARY = "bytes that are not UTF-8 text", "Use base64.b64encode(...), or save them elsewhere and pass a reference."
_ANY: TypeAdapter[Any] = TypeAdapter(Any, config=ConfigDict(ser_json_inf_nan="constants"))


def dumps(value: Any) -> Encoded:
    """For the engine's own records, which are plain JSON already."""
    return Encoded(_write(value))


class Codec:
    """Stores and restores the values of one annotation. `what` names the value in an error."""

    def __init__(self, adapter: TypeAdapter[Any] | None = None, name: str = "") -> None:
        self._adapter = adapter
        self._name = name

    def encode(self, value: Any, what: str) -> Encoded:
        try:
            if not (survey := Survey(value)).plain:
                # By field name: an alias may serve one direction only, and the field would come back as its default.
                value = (self._adapter or _ANY).dump_python(
                    value, mode="json", by_alias=False, round_trip=True, warnings=False
                )
            text = Encoded(digits.write(value, _write)) if survey.has_long_number else dumps(value)
            if len(text) > limits.PAYLOAD_BYTES:
                raise Unstorable(*TOO_LARGE)
        except Unstorable as error:
            raise unstorable(what, error) from None
        except UnicodeDecodeError:
            raise unstorable(what, Unstorable(*_BINARY)) from None
        except Exception as error:
            raise PayloadError(
                f"{what} cannot be stored: {message_of(error)}. "
                "Use JSON types, dates, decimals, UUIDs, enums, dataclasses or pydantic models."
            ) from None
        return text

    def decode(self, text: str, what: str) -> Any:
        if self._adapter is None:
            return _read(text)[0]
        try:
            return _validate(self._adapter, text)
        except ValidationError as error:
            problems = "; ".join(
                ": ".join(filter(None, [".".join(map(str, each["loc"])), each["msg"]]))
                for each in error.errors(include_url=False)[:5]
            )
        except Exception as error:
            problems = f"{type(error).__name__}: {message_of(error)}"
        raise PayloadError(
            f"{what} does not fit {self._name}: {problems}. The value is {clipped(text, 200)}. "
            "Correct the value or the annotation."
        )

    def outline(self) -> tuple[str, Any]:
        """For whoever has to type a value: the annotation's name, and its JSON Schema if it has one."""
        with suppress(Exception):
            return self._name, (self._adapter or _ANY).json_schema()
        return self._name, {}

    def round_trip(self, value: Any, what: str) -> tuple[Encoded, Any]:
        """The text to store, and the value that every pass will get from it."""
        text = self.encode(value, what)
        restored = self.decode(text, what)
        if self._adapter is None or restored == value:
            return text, restored
        if swap := swapped_classes(value, restored):
            raise PayloadError(
                f"{what} has an instance of {swap[0].__name__} that would come back as {swap[1].__name__} "
                f"under {self._name}. Correct the annotation, or tell the two apart with a field such as "
                '`kind: Literal["a"]`.'
            )
        if lost := lost_field(value, restored):
            raise PayloadError(f"{what} would lose its field {lost}, which has init=False. Make it an ordinary field.")
        # Validation may have filled in defaults, such as a fresh UUID, that replay must find again.
        filled = self.encode(restored, what)
        if is_same(restored, again := self.decode(filled, what)):
            return filled, again
        # A validator that converts must see its input once: raw JSON is kept as it came.
        if Survey(value).plain and is_same(restored, self.decode(text, what)):
            return text, restored
        raise PayloadError(
            f"{what} changes each time it is read as {self._name}, so a replay would see another value. "
            "Make its validators, defaults and __post_init__ leave a stored value as it is."
        )

    def with_defaults(self, text: str) -> str:
        """A sender's JSON, with the defaults that reading it fills in. Such a default may be a fresh UUID."""
        if self._adapter is None:
            return text
        with suppress(PayloadError):
            restored = self.decode(text, "")
            sent, filled = json.loads(text), json.loads(self.encode(restored, ""))
            merged = _merged(sent, filled)
            # A field that was sent under its alias is in `merged` twice, which a model may refuse.
            for candidate in () if merged == sent else (dumps(merged), dumps(filled)):
                with suppress(PayloadError):
                    if is_same(restored, self.decode(candidate, "")):
                        return candidate
        return text


UNTYPED = Codec()


def _merged(sent: Any, filled: Any) -> Any:
    if isinstance(sent, dict) and isinstance(filled, dict):
        added = {key: member for key, member in filled.items() if key not in sent}
        return {key: _merged(member, filled.get(key)) for key, member in sent.items()} | added
    if isinstance(sent, list) and isinstance(filled, list) and len(sent) == len(filled):
        return list(map(_merged, sent, filled))
    return sent


def _validate(adapter: TypeAdapter[Any], text: str) -> Any:
    # pydantic's JSON reader takes every fraction through a float.
    if digits.are_in(text) and "'decimal'" in repr(adapter.core_schema):
        return adapter.validate_python(json.loads(text, parse_float=digits.read_number), strict=False, by_name=True)
    try:
        return adapter.validator.validate_json(text, by_name=True)
    except ValidationError as error:
        if error.errors()[0]["type"] != "json_invalid":
            raise
    # pydantic's JSON reader refuses lone surrogates. It is tried first because only it can fill a strict model.
    return adapter.validate_python(json.loads(text), strict=False, by_name=True)


def unstorable(what: str, error: Unstorable) -> PayloadError:
    where = f" at {clipped(error.path, 200)}" if error.path else ""
    kind = PayloadTooLargeError if (error.found, error.remedy) == TOO_LARGE else PayloadError
    return kind(f"{what} has {error.found}{where}, which cannot be stored. {error.remedy}")


def parse_json(text: str | bytes, what: str) -> Any:
    """Read JSON that a person typed or a client sent."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON value")

    try:
        source = text.removeprefix("\ufeff") if isinstance(text, str) else text
        value = json.loads(source, parse_constant=refuse, parse_float=digits.read_number)
    except RecursionError:
        raise unstorable(what, Unstorable(*TOO_DEEP)) from None
    except ValueError as error:
        raise PayloadError(
            f"{what} is not valid JSON: {error}. "
            'Write text and keys in straight double quotes, and true, false and null in lower case: {"ok": true}.'
        ) from None
    return value
