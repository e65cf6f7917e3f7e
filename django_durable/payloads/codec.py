"""pydantic converts types; the standard json module writes the text, since only it keeps every string."""

import json
from typing import Any, NoReturn

from pydantic import ConfigDict, TypeAdapter, ValidationError

from django_durable import limits
from django_durable.errors import PayloadError, clipped, message_of
from django_durable.payloads.storable import TOO_DEEP, TOO_LARGE, Survey, Unstorable


class Encoded(str):
    """JSON text, ready for a column."""

    __slots__ = ()


_write = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode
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
            if not Survey(value).plain:
                value = (self._adapter or _ANY).dump_python(
                    value, mode="json", by_alias=True, round_trip=True, warnings=False
                )
            text = dumps(value)
            if len(text) > limits.PAYLOAD_BYTES:
                raise Unstorable(*TOO_LARGE)
        except Unstorable as error:
            raise unstorable(what, error) from None
        except Exception as error:
            raise PayloadError(
                f"{what} cannot be stored: {message_of(error)}. "
                "Use JSON types, dates, decimals, UUIDs, enums, dataclasses or pydantic models."
            ) from None
        return text

    def decode(self, text: str, what: str) -> Any:
        if self._adapter is None:
            return json.loads(text)
        try:
            # pydantic's JSON reader refuses lone surrogates, but only it can fill a strict model.
            if "\\ud" in text:
                return self._adapter.validate_python(json.loads(text), strict=False)
            return self._adapter.validate_json(text)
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

    def round_trip(self, value: Any, what: str) -> tuple[Encoded, Any]:
        """The text to store, and the value that every pass will get from it."""
        text = self.encode(value, what)
        restored = self.decode(text, what)
        if self._adapter is not None and restored != value:
            # Validation may have filled in defaults, such as a fresh UUID, that replay must find again.
            text = self.encode(restored, what)
            restored = self.decode(text, what)
        return text, restored


UNTYPED = Codec()


def unstorable(what: str, error: Unstorable) -> PayloadError:
    where = f" at {clipped(error.path, 200)}" if error.path else ""
    return PayloadError(f"{what} has {error.found}{where}, which cannot be stored. {error.remedy}")


def parse_json(text: str | bytes, what: str) -> Any:
    """Read JSON that a person typed or a client sent."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON value")

    try:
        value = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text, parse_constant=refuse)
    except RecursionError:
        raise unstorable(what, Unstorable(*TOO_DEEP)) from None
    except ValueError as error:
        raise PayloadError(
            f'{what} is not valid JSON: {error}. Write text and keys in straight double quotes: {{"ok": true}}.'
        ) from None
    return value
