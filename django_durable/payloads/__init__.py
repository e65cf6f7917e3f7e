"""Turns values into text for the database, and back.

A stored value is plain JSON. If JSON alone would lose something, a second line of type notes follows: see `stored.py`.
"""

from django_durable.payloads.annotations import annotation_of, codec_for
from django_durable.payloads.codec import UNTYPED, Codec
from django_durable.payloads.plain import parse_json, to_plain_json
from django_durable.payloads.signatures import signature_of
from django_durable.payloads.stored import Encoded, dumps

__all__ = [
    "UNTYPED",
    "Codec",
    "Encoded",
    "annotation_of",
    "codec_for",
    "dumps",
    "parse_json",
    "signature_of",
    "to_plain_json",
]
