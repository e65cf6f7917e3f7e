"""Reading a request's body."""

import base64
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

from django.core.exceptions import RequestDataTooBig, SuspiciousOperation
from django.core.files.uploadedfile import UploadedFile
from django.http import HttpRequest, UnreadablePostError
from django.http.multipartparser import MultiPartParserError

from django_durable import limits
from django_durable.errors import PayloadError
from django_durable.payloads import parse_json
from django_durable.views.routing import Refusal

_FORM = "application/x-www-form-urlencoded"
_MULTIPART = "multipart/form-data"


def raw(request: HttpRequest) -> bytes:
    """The bytes, if they are all there and within the limit."""
    declared = str(request.headers.get("Content-Length") or 0)
    if not declared.isdecimal() or len(declared) > 20:
        raise Refusal(400, "malformed_body", "Content-Length is not a number. Send the body's length in bytes.")
    try:
        if int(declared) > limits.PAYLOAD_BYTES or len(request.body) > limits.PAYLOAD_BYTES:
            raise RequestDataTooBig
    except RequestDataTooBig:
        detail = f"The body is over {limits.PAYLOAD_BYTES // 2**20} MiB, or this site's own limit. Send a reference."
        raise Refusal(413, "too_large", detail) from None
    except UnreadablePostError:
        raise Refusal(400, "malformed_body", "The body was cut short. Send it again.") from None
    if len(request.body) < int(declared):
        raise Refusal(400, "malformed_body", "The body is shorter than its Content-Length. Send it again.")
    # Under WSGI, Django reads a chunked body as empty.
    if not request.body and "chunked" in request.headers.get("Transfer-Encoding", "").lower():
        raise Refusal(411, "length_required", "This server cannot read a chunked body. Send Content-Length.")
    if request.headers.get("Content-Encoding", "").lower() not in ("", "identity"):
        raise Refusal(415, "unsupported_encoding", "The body has a Content-Encoding. Send it uncompressed.")
    return request.body


def json_value(request: HttpRequest) -> Any:
    """JSON, whatever the type says: `curl -d` calls it a form. A form with no fields is no body."""
    if request.content_type in (_FORM, _MULTIPART) and request.POST.keys() <= {"csrfmiddlewaretoken"}:
        return None
    return _json(request)


def json_object(value: Any, what: str, required: str, *optional: str) -> dict[str, Any]:
    known = ", ".join([required, *optional])
    if not isinstance(value, dict) or required not in value:
        raise Refusal(400, "invalid_argument", f'{what} must be a JSON object with "{required}". Its keys: {known}.')
    for key in value.keys() - {required, *optional}:
        raise Refusal(400, "invalid_argument", f"{what} has the unknown key {key[:100]!r}. Its keys: {known}.")
    return value


def callback_value(request: HttpRequest) -> Any:
    """JSON or a form as data, anything else as text."""
    kind = request.content_type or ""
    if kind.endswith(("/json", "+json")):
        return _json(request)
    if kind == _MULTIPART:
        return _multipart(request)
    text = _text(request)
    if kind != _FORM:
        return text
    # The type that curl and many HTTP libraries give to any body.
    if text.lstrip().startswith(("{", "[")):
        with suppress(PayloadError):
            return parse_json(text, "The body")
    try:
        return _grouped(parse_qsl(text, keep_blank_values=True, encoding=_charset(request), errors="strict"))
    except ValueError as error:
        raise _undecodable(error) from None


def _json(request: HttpRequest) -> Any:
    text = _text(request)
    return parse_json(text, "The body") if text.strip() else None


def _charset(request: HttpRequest) -> str:
    return (request.content_params or {}).get("charset", "utf-8")


def _text(request: HttpRequest) -> str:
    try:
        return raw(request).decode(_charset(request)).removeprefix("\ufeff")
    except (LookupError, ValueError) as error:
        raise _undecodable(error) from None


def _undecodable(error: Exception) -> Refusal:
    detail = f"The body is not text in its charset: {error}. Send UTF-8, or name the charset in Content-Type."
    return Refusal(400, "malformed_body", detail)


def _multipart(request: HttpRequest) -> dict[str, Any]:
    try:
        parts: list[tuple[str, Any]] = [*request.POST.lists(), *request.FILES.lists()]
    except (MultiPartParserError, SuspiciousOperation) as error:
        raise Refusal(400, "malformed_body", f"The multipart body cannot be read: {error}") from None
    return _grouped((name, _part(value)) for name, values in parts for value in values)


def _part(value: object) -> object:
    if not isinstance(value, UploadedFile):
        return value
    content = base64.b64encode(value.read()).decode()
    return {"filename": value.name, "content_type": value.content_type, "base64": content}


def _grouped(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A key that is repeated gets a list."""
    lists: dict[str, list[Any]] = {}
    for name, value in pairs:
        lists.setdefault(name, []).append(value)
    return {name: values[0] if len(values) == 1 else values for name, values in lists.items()}
