"""Reading a request's body."""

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
_OR_RAW = "A webhook with raw=True takes any body as it is."


def raw(request: HttpRequest) -> bytes:
    """The bytes that were sent, if they are all there and within the limit."""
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
    """JSON, whatever the type says: `curl -d` calls it a form. A form with no fields is no body."""
    if request.content_type in (_FORM, _MULTIPART) and {*request.POST, *request.FILES} <= {"csrfmiddlewaretoken"}:
        return None
    try:
        return _json(_inflated(request), _charset(request))
    except (LookupError, ValueError) as error:
        raise Refusal(400, "malformed_body", _unreadable(error)) from None


def json_object(value: Any, what: str, required: str, *optional: str) -> dict[str, Any]:
    known = ", ".join([required, *optional])
    if not isinstance(value, dict) or required not in value:
        raise Refusal(400, "invalid_argument", f'{what} must be a JSON object with "{required}". Its keys: {known}.')
    for key in value.keys() - {required, *optional}:
        raise Refusal(400, "invalid_argument", f"{what} has the unknown key {key[:100]!r}. Its keys: {known}.")
    return value


def callback_value(request: HttpRequest, *, as_it_came: bool) -> Any:
    """JSON or a form as data, anything else as text; or else a Callback."""
    body = _inflated(request)
    if as_it_came:
        query = forms.urlencoded(query_string(request), "utf-8", "surrogateescape")
        return Callback(body, request.headers.get("Content-Type", ""), query)
    try:
        return _by_type(request, body)
    except PayloadError as error:
        raise Refusal(400, "invalid_payload", f"{error} {_OR_RAW}") from None
    except (LookupError, ValueError) as error:
        raise Refusal(400, "malformed_body", f"{_unreadable(error)} {_OR_RAW}") from None


def query_string(request: HttpRequest) -> str:
    text: str = request.META.get("QUERY_STRING", "")
    # WSGI hands over bytes as Latin-1.
    return text.encode("latin-1").decode(errors="surrogateescape") if isinstance(request, WSGIRequest) else text


def _by_type(request: HttpRequest, body: bytes) -> Any:
    kind, charset = request.content_type or "", _charset(request)
    if kind.endswith(("/json", "+json")):
        return _json(body, charset)
    if kind == _MULTIPART:
        return forms.multipart(body, (request.content_params or {}).get("boundary", ""), charset)
    if kind == _FORM and not forms.looks_urlencoded(body):
        return _json(body, charset, "The body, which is no form,")
    text = body.decode(charset).removeprefix("\ufeff")
    return forms.urlencoded(text, charset) if kind == _FORM else text


def _json(body: bytes, charset: str, what: str = "The body") -> Any:
    # Given bytes, the json module reads UTF-16 and UTF-32 too.
    source = body.removeprefix(codecs.BOM_UTF8) if codecs.lookup(charset).name == "utf-8" else body.decode(charset)
    return parse_json(source, what) if source.strip() else None


def _charset(request: HttpRequest) -> str:
    return (request.content_params or {}).get("charset", "utf-8")


def _unreadable(error: Exception) -> str:
    if isinstance(error, LookupError | UnicodeError):
        return f"The body is not text in its charset: {error}. Send UTF-8, or name the charset in Content-Type."
    return f"The body cannot be read: {error}."


def _inflated(request: HttpRequest) -> bytes:
    body = raw(request)
    names = [each.strip() for each in request.headers.get("Content-Encoding", "").lower().split(",")]
    codings = [name for name in names if not _changes_nothing(name)]
    if not (codings and body):
        return body
    if codings not in (["gzip"], ["x-gzip"], ["deflate"]):
        raise Refusal(415, "unsupported_encoding", "The body's Content-Encoding is unknown. Use gzip, or none.")
    # No more than the limit is ever inflated: a few kilobytes can stand for gigabytes.
    most = bounds.PAYLOAD_BYTES + 1
    try:
        body = _undeflated(body, most) if codings == ["deflate"] else gzip.GzipFile(fileobj=BytesIO(body)).read(most)
    except (EOFError, OSError, zlib.error) as error:
        raise Refusal(400, "malformed_body", f"The body is not whole {codings[0]} data: {error}.") from None
    if len(body) == most:
        raise _too_large()
    return body


def _undeflated(body: bytes, most: int) -> bytes:
    inflater = zlib.decompressobj()
    body = inflater.decompress(body, most)
    if len(body) < most and (inflater.unused_data or not inflater.eof):
        raise EOFError("it does not end where the body does")
    return body


def _changes_nothing(coding: str) -> bool:
    """Some senders put their charset in Content-Encoding."""
    with suppress(LookupError, ValueError):
        return coding in ("", "identity") or bool("a".encode(coding))
    return False


def _too_large() -> Refusal:
    detail = f"The body is over {bounds.PAYLOAD_BYTES // 2**20} MiB, or this site's own limit. Send a reference."
    return Refusal(413, "too_large", detail)
