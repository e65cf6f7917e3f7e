"""Short runs in each of which two things meet, such as two copies of a delivery, and what is done to them."""

import random
from typing import Any

Plan = dict[str, Any]
Script = list[tuple[str, Any]]

_WEIGHTS = {
    "receiver": 1.5,
    "holder": 1,
    "patient": 1,
    "ballot": 1.5,
    "subscriber": 3,
    "watcher": 2,
    "latecomer": 2,
    "restarter": 2,
    "narrator": 2,
}
WORKFLOWS = tuple(_WEIGHTS)
# Two of these in a row are done at once, each on a connection of its own.
RIVALS = {"last vote", "withdraw", "deliver"}
# The primary keys of the people in a ballot.
FIRST, SECOND, EXCLUDED = 1, 2, 3
# How many each of a narrator's steps emits.
CHUNKS = 5
# So many runs in a row share a topic.
_NEIGHBOURS = 100


def plan(draw: random.Random, number: int) -> Plan:
    """`size` is in milliseconds. Some workflows have a variant, which `twist` chooses."""
    return {
        "workflow": draw.choices(WORKFLOWS, list(_WEIGHTS.values()))[0],
        "number": number,
        "topic": f"news-{number // _NEIGHBOURS}",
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
        case "subscriber":
            # The subscriber reads until this last one, so it must not be sent too soon.
            return [("broadcast", hold()), ("broadcast", hold()), ("last broadcast", hold())]
        case "watcher":
            # Unless the sender waits for the run, the save mostly comes before the wait, which then cannot time out.
            first = draw.choice([[], [("see it begin", None)]])
            return [*first, *draw.choice([[], [("save", ("packed", hold()))]]), ("save", ("paid", hold()))]
        case "ballot":
            rivals = draw.sample([("last vote", (SECOND, hold())), ("withdraw", hold())], 2)
            return [("vote", (FIRST, 0)), ("vote", (draw.choice([FIRST, EXCLUDED]), 0)), *rivals]
        case "receiver":
            return [("deliver", hold()), ("deliver", hold()), signal]
        case "latecomer":
            return [*draw.choice([[], [], [("see it wait", "")]]), ("signal with ttl", draw.randint(1, 200)), signal]
        case "restarter":
            again = [("signal with start", hold()) for _ in range(draw.randint(2, 3))]
            return [*again, *draw.choice([[], [("restart", None), signal]])]
        case "narrator":
            return [*[("read", None)] * 3, ("last read", None)]
        case "patient":
            return [("retry", planned["twist"])]
        case _:
            return [signal, ("start heir", None), ("see it wait", "/heir"), ("rewind", 0), signal]
