"""Values as ASCII JSON text, and the way back through annotations."""

from django_durable.payloads.annotations import annotation_of, codec_for
from django_durable.payloads.codec import UNTYPED, Codec, Encoded, dumps, parse_json
from django_durable.payloads.signatures import signature_of

__all__ = ["UNTYPED", "Codec", "Encoded", "annotation_of", "codec_for", "dumps", "parse_json", "signature_of"]
