"""Plain JSON without type notes, for values that people type in and values that are only displayed."""

import json
from typing import Any, NoReturn

from django_durable.errors import PayloadError
from django_durable.payloads import long_numbers
from django_durable.payloads.storable import TOO_DEEP, Unstorable, refusing
from django_durable.payloads.stored import Encoded
from django_durable.payloads.writer import Writer

_BINARY = "bytes that are not UTF-8 text", "Use base64.b64encode(...), or save them elsewhere and pass a reference."


def to_plain_json(value: Any, what: str) -> Encoded:
    """Encode a value that no workflow reads back, such as an event. `what` names the value in an error."""
    with refusing(what):
        written = Writer(value)
        if written.has_type("base64"):
            raise Unstorable(*_BINARY)
        return written.json


def parse_json(text: str | bytes, what: str) -> Any:
    """Parse JSON that a person typed or a client sent. Raise PayloadError if it is invalid."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON value")

    try:
        source = text.removeprefix("\ufeff") if isinstance(text, str) else text
        value = json.loads(source, parse_constant=refuse, parse_float=long_numbers.read_number)
    except RecursionError:
        raise Unstorable(*TOO_DEEP).in_words(what) from None
    except ValueError as error:
        raise PayloadError(
            f"{what} is not valid JSON: {error}. "
            'Write text and keys in straight double quotes, and true, false and null in lower case: {"ok": true}.'
        ) from None
    return value
