"""Checks on the strings that identify things: tokens, run ids, keys and names."""

import hashlib
import re
import reprlib

from django_durable import bounds
from django_durable.errors import ConfigError

# Tokens with this prefix are reserved for the engine.
ENGINE_PREFIX = "durable:"

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def check_name(value: object, what: str) -> str:
    """Return the value as a plain str, or raise ConfigError if it is not a valid name. `what` names it in errors."""
    if not isinstance(value, str):
        raise ConfigError(
            f"The {what} must be a string, not {type(value).__name__} ({reprlib.repr(value)}). Pass it as text."
        )
    if not value or value.isspace():
        raise ConfigError(f"The {what} is empty. Give one of 1 to {bounds.NAME_LENGTH} characters.")
    if len(value) > bounds.NAME_LENGTH:
        raise ConfigError(
            f"The {what} {reprlib.repr(value)} has {len(value)} characters; "
            f"the limit is {bounds.NAME_LENGTH}. Shorten it, or use a hash of it."
        )
    if _UNSTORABLE.search(value):
        raise ConfigError(f"The {what} {value!r} contains NUL or a lone surrogate. Remove that character.")
    # Reduce a str subclass, such as an enum member, to the text that the database would store.
    return str.__str__(value)


def check_token(value: object) -> str:
    """Check a user's token as `check_name` does, and also refuse the engine's reserved prefix."""
    token = check_name(value, "token")
    if token.startswith(ENGINE_PREFIX):
        raise ConfigError(f"The token {token!r} starts with {ENGINE_PREFIX!r}, which is reserved. Rename it.")
    return token


def could_be_stored(value: str) -> bool:
    """Return whether a row could have this string as a name. If not, PostgreSQL may refuse even to look it up."""
    return len(value) <= bounds.NAME_LENGTH and not _UNSTORABLE.search(value)


def digest(*parts: str) -> str:
    """Return a stable hash of the strings, as 32 hexadecimal digits."""
    return hashlib.sha256("\0".join(parts).encode("utf-8", "backslashreplace")).hexdigest()[:32]
