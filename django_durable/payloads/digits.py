"""A sender's numbers that have more digits than a float holds, kept whole for a `Decimal` to read."""

import json
import math
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from typing import Any


class LongNumber(float):
    """A float to all who ask for one. pydantic makes a Decimal from its `str()`."""

    digits: str

    def __str__(self) -> str:
        return self.digits


def read_number(digits: str) -> float:
    number = float(digits)
    try:
        if repr(number) == digits or not math.isfinite(number) or Decimal(repr(number)) == Decimal(digits):
            return number
    except InvalidOperation:
        raise ValueError("a number's exponent is out of range") from None
    long = LongNumber(number)
    long.digits = digits
    return long


def write(value: Any, otherwise: Callable[[Any], str]) -> str:
    """Plain JSON, with each LongNumber whole. The json module would round it."""
    if isinstance(value, LongNumber):
        return f"{Decimal(value.digits):E}"
    if isinstance(value, dict):
        return "{" + ",".join(f"{otherwise(key)}:{write(each, otherwise)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(write(each, otherwise) for each in value) + "]"
    return otherwise(value)


def are_in(text: str) -> bool:
    """Whether stored text has a LongNumber."""
    # No float is written with a capital E, so a replay need not parse every value twice.
    if "E+" not in text and "E-" not in text:
        return False
    numbers: list[str] = []
    json.loads(text, parse_float=numbers.append)
    return any("E" in each for each in numbers)
