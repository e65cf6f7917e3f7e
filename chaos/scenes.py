"""Short runs in each of which two things meet, such as two copies of a delivery, and what is done to them."""

import random
from typing import Any

Plan = dict[str, Any]
Script = list[tuple[str, Any]]

_WEIGHTS = {
    "receiver": 1.5,
    "holder": 1,
    "patient": 1,
}
WORKFLOWS = tuple(_WEIGHTS)
# Two of these in a row are done at once, each on a connection of its own.
RIVALS = {"deliver"}


def plan(draw: random.Random, number: int) -> Plan:
    """`size` is in milliseconds. Some workflows have a variant, which `twist` chooses."""
    return {
        "workflow": draw.choices(WORKFLOWS, list(_WEIGHTS.values()))[0],
        "number": number,
        "size": draw.randint(1, 300),
        "twist": draw.random() < 0.4,
    }


def script(draw: random.Random, planned: Plan) -> Script:
    """The sender's actions after the start."""

    def hold() -> float:
        """Seconds for which the transaction stays open."""
        return draw.choice([0, 0, 0.03])

    signal = "signal", ("", 0)
    match planned["workflow"]:
        case "receiver":
            return [("deliver", hold()), ("deliver", hold()), signal]
        case "patient":
            return [("retry", planned["twist"])]
        case _:
            return [signal, ("start heir", None), ("see it wait", "/heir"), ("rewind", 0), signal]
