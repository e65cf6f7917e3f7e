"""Strict parsers for form bodies.

Django's own parsers replace bytes that they cannot decode, and skip a part that they cannot read.
"""

import base64
import binascii
import re
from collections.abc import Iterable
from email.parser import HeaderParser
from typing import Any
from urllib.parse import parse_qsl

from django.utils.http import parse_header_parameters

from django_durable import bounds


def looks_urlencoded(body: bytes) -> bool:
    """Return whether the body looks like a form. curl and many libraries label JSON, XML or prose as one too."""
    return not body or bool(re.match(rb"""[^="'{}<>\n]*=""", body))


def urlencoded(text: str, charset: str, errors: str = "strict") -> dict[str, Any]:
    """Parse a URL-encoded form or a query string into a dict."""
    return _grouped(parse_qsl(text, keep_blank_values=True, encoding=charset, errors=errors))


def multipart(body: bytes, boundary: str, charset: str) -> dict[str, Any]:
    """Parse a multipart form into a dict. Raise ValueError or LookupError rather than lose any data."""
    if not boundary:
        raise ValueError("its Content-Type names no boundary")
    if not body:
        return {}
    delimiter = re.escape(f"\r\n--{boundary}".encode("ascii"))
    parts, *epilogue = re.split(delimiter + b"--", b"\r\n" + body, maxsplit=1)
    if not epilogue:
        raise ValueError("its closing boundary is missing, or its lines do not end in CRLF")
    preamble, *found = re.split(delimiter + rb"[ \t]*\r\n", parts)
    if re.search(delimiter, preamble):
        raise ValueError("its lines do not end in CRLF")
    return _grouped(_parse_part(part, charset) for part in found)


def _parse_part(part: bytes, charset: str) -> tuple[str, Any]:
    """Return one part's name and value. The value is text, or for a file a dict with its content in base64."""
    head, blank_line, content = part.partition(b"\r\n\r\n")
    if len(head) > bounds.PART_HEADER_BYTES or not (blank_line or head.endswith(b"\r\n")):
        raise ValueError(f"a part's headers do not end within {bounds.PART_HEADER_BYTES} bytes")
    headers = HeaderParser().parsestr(head.decode(charset))
    disposition = parse_header_parameters(headers.get("Content-Disposition", ""))[1]
    if "name" not in disposition:
        raise ValueError("a part has no name")
    kind, options = parse_header_parameters(headers.get("Content-Type", ""))
    transfer = headers.get("Content-Transfer-Encoding", "").strip().lower()
    if transfer == "base64":
        content = base64.b64decode(b"".join(content.split()), validate=True)
    elif transfer == "quoted-printable":
        content = binascii.a2b_qp(content)
    if not disposition.get("filename"):
        return disposition["name"], content.decode(options.get("charset", charset))
    file = {"filename": _safe_file_name(disposition["filename"]), "content_type": kind}
    return disposition["name"], {**file, "base64": base64.b64encode(content).decode()}


def _safe_file_name(path: str) -> str:
    """Return a file's name without directories or unprintable characters, since a step may save the file under it."""
    name = "".join(filter(str.isprintable, re.split(r"[/\\]", path)[-1]))
    return "" if name in (".", "..") else name


def _grouped(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Collect name and value pairs into a dict. A name that is repeated gets a list of its values."""
    lists: dict[str, list[Any]] = {}
    for name, value in pairs:
        lists.setdefault(name, []).append(value)
    return {name: values[0] if len(values) == 1 else values for name, values in lists.items()}
