"""`Callback`, the payload of a webhook request that is delivered unparsed, and its stored form."""

import base64
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BeforeValidator, model_serializer
from pydantic.dataclasses import dataclass

from django_durable.errors import PayloadError
from django_durable.payloads.annotations import codec_for
from django_durable.payloads.codec import Codec

# The first key of the stored form. A wait on an ordinary token knows of no webhook, and recognizes a Callback by this
# key.
_MARK = "durable:callback"


def _from_base64(value: Any) -> Any:
    return base64.b64decode(value, validate=True) if isinstance(value, str) else value


@dataclass(frozen=True)
class Callback:
    """What `raw=True` gives. `content_type` is the whole header. In `query`, a repeated key has a list."""

    body: Annotated[bytes, BeforeValidator(_from_base64)]
    content_type: str
    query: dict[str, Any]

    @model_serializer
    def _stored(self) -> dict[str, Any]:
        body = base64.b64encode(self.body).decode()
        return {_MARK: 1, "content_type": self.content_type, "query": self.query, "body": body}


def read_payload(text: str, codec: Codec) -> Any:
    """Decode a signal's payload. A stored Callback is recognized and rebuilt even if the wait has no schema."""
    if not codec.is_typed and text.startswith(f'{{"{_MARK}":1,'):
        with suppress(PayloadError):
            return codec_for(Callback, "The payload").decode(text, "The payload")
    return codec.decode(text, "The payload")
