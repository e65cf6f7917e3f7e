"""What each limited run does, and what is done to it."""

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

Plan = dict[str, Any]


class Terms(NamedTuple):
    concurrency: int | None = None
    rate: int | None = None
    # Milliseconds.
    period: int = 0


STEP_LIMITS = {"single": Terms(1), "few": Terms(2), "paced": Terms(None, 2, 400), "both": Terms(2, 3, 500)}
# By the name of the workflow that is under each.
RUN_LIMITS = {"in_turn": Terms(1), "item": Terms(2)}
WORKFLOWS = ("in_turn", "throttled", "throttled_tasks")
# So many runs in a row share their keys. Lines form at once, and yet grow no longer in a long campaign.
_NEIGHBOURS = 60


def plan(draw: random.Random, number: int) -> Plan:
    """It has a lap of operations for each `continue_as_new`, and one more."""
    workflow = draw.choices(WORKFLOWS, [2, 1, 1])[0]
    grow = _turn if workflow == "in_turn" else _throttled
    laps = [grow(draw) for _ in range(draw.choice([1, 1, 1, 2]))]
    if is_retried := draw.random() < 0.2:
        laps[-1].append({"kind": "step", "works": [_work(draw, None, "broken")]})
    for lap, operations in enumerate(laps):
        for place, operation in enumerate(operations):
            for index, work in enumerate(operation["works"]):
                work["call"] = f"{lap}.{place}.{index}"
    return {
        "workflow": workflow,
        "number": number,
        "key": number // _NEIGHBOURS,
        "options": {"priority": draw.choice([0, 0, 0, 10, -10]), "delay": draw.choice([None] * 9 + ["200ms"])},
        "laps": laps,
        "lap": 0,
        "is_retried": is_retried,
        "fails": draw.random() < 0.1,
    }


def _turn(draw: random.Random) -> list[Plan]:
    """A step at each end, so that the log shows all of the time for which the run holds its slot."""
    first, last = ({"kind": "step", "works": [_work(draw, None)]} for _ in range(2))
    sleep = {"kind": "sleep", "works": [], "size": draw.randint(1, 200)}
    return [first, *draw.choice([[], [sleep], [sleep], [_operation(draw, "step")]]), last]


def _throttled(draw: random.Random) -> list[Plan]:
    kinds = draw.choices(["step", "parallel", "race", "map"], [4, 3, 2, 1], k=draw.randint(2, 3))
    return [_operation(draw, kind) for kind in kinds]


def _operation(draw: random.Random, kind: str) -> Plan:
    if kind == "map":
        return {"kind": kind, "works": [_work(draw, None, draw.choice([None, None, "bad"])) for _ in range(4)]}
    limit = draw.choice(list(STEP_LIMITS))
    works = [_work(draw, limit) for _ in range({"step": 1, "race": 2, "parallel": 4}[kind])]
    return {"kind": kind, "works": works, "size": draw.randint(1, 200)}


def _work(draw: random.Random, limit: str | None, trouble: str | None = None) -> Plan:
    """One call of a step. A few outlast the lease, so that their slots have to be renewed."""
    troubles = [None] * 6 + ["flaky"] + ["refused"] * (3 if limit == "single" else 1)
    size = 1300 if draw.random() < 0.02 else draw.randint(1, 80)
    return {"limit": limit, "size": size, "trouble": trouble or draw.choice(troubles)}


def script(draw: random.Random, planned: Plan) -> Iterator[tuple[str, Any]]:
    """The sender's actions after the start."""
    if planned["is_retried"]:
        yield "retry", None
    if draw.random() < 0.2:
        if draw.random() < 0.6:
            yield "see it begin", None
        yield "rewind", draw.random()
    if draw.random() < 0.2:
        if draw.random() < 0.6:
            yield "see it begin", None
        yield "cancel", draw.random() < 0.5
