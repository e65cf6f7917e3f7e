"""Reads, decompresses and parses request bodies. A bad body raises Refusal or PayloadError."""

import codecs
import gzip
import zlib
from contextlib import suppress
from io import BytesIO
from typing import Any

from django.core.exceptions import RequestDataTooBig
from django.core.handlers.wsgi import WSGIRequest
from django.http import HttpRequest, UnreadablePostError

from django_durable import bounds
from django_durable.errors import PayloadError
from django_durable.payloads import parse_json
from django_durable.payloads.callback import Callback
from django_durable.presentation.http import forms
from django_durable.presentation.http.routing import Refusal

_FORM = "application/x-www-form-urlencoded"
_MULTIPART = "multipart/form-data"
_RAW_HINT = "A webhook with raw=True takes any body as it is."


def raw(request: HttpRequest) -> bytes:
    """Return the body's bytes as they were sent. Raise Refusal if the body is incomplete or too large."""
    declared = str(request.headers.get("Content-Length") or 0)
    if not declared.isdecimal() or len(declared) > 20:
        raise Refusal(400, "malformed_body", "Content-Length is not a number. Send the body's length in bytes.")
    try:
        if int(declared) > bounds.PAYLOAD_BYTES or len(request.body) > bounds.PAYLOAD_BYTES:
            raise RequestDataTooBig
    except RequestDataTooBig:
        raise _too_large() from None
    except UnreadablePostError:
        raise Refusal(400, "malformed_body", "The body was cut short. Send it again.") from None
    if len(request.body) < int(declared):
        raise Refusal(400, "malformed_body", "The body is shorter than its Content-Length. Send it again.")
    # Under WSGI, Django reads a chunked body as empty.
    if not request.body and "chunked" in request.headers.get("Transfer-Encoding", "").lower():
        raise Refusal(411, "length_required", "This server cannot read a chunked body. Send Content-Length.")
    return request.body


def json_value(request: HttpRequest) -> Any:
    """Parse the body as JSON, whatever its Content-Type, since `curl -d` labels JSON as a form.

    Return None for an empty body, or for a form that has no fields besides the CSRF token.
    """
    if request.content_type in (_FORM, _MULTIPART) and {*request.POST, *request.FILES} <= {"csrfmiddlewaretoken"}:
        return None
    try:
        return _parse_json_body(_decompressed(request), _charset(request))
    except (LookupError, ValueError) as error:
        raise Refusal(400, "malformed_body", _unreadable_message(error)) from None


def json_object(value: Any, what: str, required: str, *optional: str) -> dict[str, Any]:
    """Return `value` if it is a dict with the required key and no unknown one. `what` names it in the refusal."""
    known = ", ".join([required, *optional])
    if not isinstance(value, dict) or required not in value:
        raise Refusal(400, "invalid_argument", f'{what} must be a JSON object with "{required}". Its keys: {known}.')
    for key in value.keys() - {required, *optional}:
        raise Refusal(400, "invalid_argument", f"{what} has the unknown key {key[:100]!r}. Its keys: {known}.")
    return value


def callback_value(request: HttpRequest, *, raw: bool) -> Any:
    """Return the payload of a webhook call: JSON or a form as data, and anything else as text.

    With `raw`, return a Callback that holds the unparsed body.
    """
    body = _decompressed(request)
    if raw:
        query = forms.urlencoded(query_string(request), "utf-8", "surrogateescape")
        return Callback(body, request.headers.get("Content-Type", ""), query)
    try:
        return _parse_by_type(request, body)
    except PayloadError as error:
        raise Refusal(400, "invalid_payload", f"{error} {_RAW_HINT}") from None
    except (LookupError, ValueError) as error:
        raise Refusal(400, "malformed_body", f"{_unreadable_message(error)} {_RAW_HINT}") from None


def query_string(request: HttpRequest) -> str:
    """Return the query string as text, decoded as UTF-8 under WSGI too."""
    text: str = request.META.get("QUERY_STRING", "")
    # WSGI hands over bytes as Latin-1.
    return text.encode("latin-1").decode(errors="surrogateescape") if isinstance(request, WSGIRequest) else text


def _parse_by_type(request: HttpRequest, body: bytes) -> Any:
    """Parse the body according to the request's Content-Type."""
    media_type = request.content_type or ""
    charset = _charset(request)
    if media_type.endswith(("/json", "+json")):
        return _parse_json_body(body, charset)
    if media_type == _MULTIPART:
        return forms.multipart(body, (request.content_params or {}).get("boundary", ""), charset)
    if media_type == _FORM and not forms.looks_urlencoded(body):
        return _parse_json_body(body, charset, "The body, which is no form,")
    text = body.decode(charset).removeprefix("\ufeff")
    return forms.urlencoded(text, charset) if media_type == _FORM else text


def _parse_json_body(body: bytes, charset: str, what: str = "The body") -> Any:
    """Parse a JSON body in the given charset. A blank body gives None."""
    # Given bytes, the json module reads UTF-16 and UTF-32 too.
    source = body.removeprefix(codecs.BOM_UTF8) if codecs.lookup(charset).name == "utf-8" else body.decode(charset)
    return parse_json(source, what) if source.strip() else None


def _charset(request: HttpRequest) -> str:
    return (request.content_params or {}).get("charset", "utf-8")


def _unreadable_message(error: Exception) -> str:
    """Return the message for a body that could not be decoded or parsed."""
    if isinstance(error, LookupError | UnicodeError):
        return f"The body is not text in its charset: {error}. Send UTF-8, or name the charset in Content-Type."
    return f"The body cannot be read: {error}."


def _decompressed(request: HttpRequest) -> bytes:
    """Return the body, decompressed according to its Content-Encoding."""
    body = raw(request)
    names = [each.strip() for each in request.headers.get("Content-Encoding", "").lower().split(",")]
    codings = [name for name in names if not _is_uncompressed(name)]
    if not (codings and body):
        return body
    if codings not in (["gzip"], ["x-gzip"], ["deflate"]):
        raise Refusal(415, "unsupported_encoding", "The body's Content-Encoding is unknown. Use gzip, or none.")
    # Stop decompressing just past the limit, since a few kilobytes can expand to gigabytes.
    max_bytes = bounds.PAYLOAD_BYTES + 1
    try:
        body = (
            _decompress_deflate(body, max_bytes)
            if codings == ["deflate"]
            else gzip.GzipFile(fileobj=BytesIO(body)).read(max_bytes)
        )
    except (EOFError, OSError, zlib.error) as error:
        raise Refusal(400, "malformed_body", f"The body is not whole {codings[0]} data: {error}.") from None
    if len(body) == max_bytes:
        raise _too_large()
    return body


def _decompress_deflate(body: bytes, max_bytes: int) -> bytes:
    """Decompress at most `max_bytes` of zlib data. Raise EOFError if it is incomplete or has bytes after its end."""
    inflater = zlib.decompressobj()
    body = inflater.decompress(body, max_bytes)
    if len(body) < max_bytes and (inflater.unused_data or not inflater.eof):
        raise EOFError("it does not end where the body does")
    return body


def _is_uncompressed(coding: str) -> bool:
    """Return whether a Content-Encoding needs no decompression. Some senders put their charset in that header."""
    with suppress(LookupError, ValueError):
        # encode() raises unless `coding` is the name of a charset.
        return coding in ("", "identity") or bool("a".encode(coding))
    return False


def _too_large() -> Refusal:
    detail = f"The body is over {bounds.PAYLOAD_BYTES // 2**20} MiB, or this site's own limit. Send a reference."
    return Refusal(413, "too_large", detail)
