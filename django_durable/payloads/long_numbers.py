"""Preserves JSON numbers that have more digits than a float holds, so that a `Decimal` can read them exactly."""

import json
import math
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from typing import Any


class LongNumber(float):
    """A float that remembers its original digits. pydantic makes a Decimal from its `str()`, which returns them."""

    digits: str

    def __str__(self) -> str:
        return self.digits


def read_number(digits: str) -> float:
    """Parse a JSON fraction as a float, or as a LongNumber if a float would lose digits."""
    number = float(digits)
    try:
        if repr(number) == digits or not math.isfinite(number) or Decimal(repr(number)) == Decimal(digits):
            return number
    except InvalidOperation:
        raise ValueError("a number's exponent is out of range") from None
    long = LongNumber(number)
    long.digits = digits
    return long


def write(value: Any, write_json: Callable[[Any], str]) -> str:
    """Return JSON text with all the digits of each LongNumber, which the json module would round.

    `write_json` encodes the keys and every other scalar.
    """
    if isinstance(value, LongNumber):
        return f"{Decimal(value.digits):E}"
    if isinstance(value, dict):
        return "{" + ",".join(f"{write_json(key)}:{write(each, write_json)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(write(each, write_json) for each in value) + "]"
    return write_json(value)


def are_in(text: str) -> bool:
    """Return whether stored text contains a LongNumber."""
    # Only a LongNumber is written with a capital E. This check saves a replay from parsing every value twice.
    if "E+" not in text and "E-" not in text:
        return False
    numbers: list[str] = []
    json.loads(text, parse_float=numbers.append)
    return any("E" in each for each in numbers)
