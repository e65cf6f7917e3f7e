"""Runs that strain a worker: many slow async steps at once, workflow code that hangs, and long runs of signals."""

import random
from typing import Any

from chaos import trees

Plan = dict[str, Any]

# Of each 200 numbers. They are consecutive, so that their steps are in flight together.
_SLOW = range(30, 42)
_LONG = range(50, 54)
# Of each 1,000 numbers. They are few, since each holds up a worker, and they start among the slow async steps.
_HANGING = {36: "spinner", 236: "sleeper"}
HANGING_WORKFLOWS = tuple(_HANGING.values())
# What the sender does to a run that hangs, after the start.
HANGING_SCRIPT = [("see it blocked", None), ("cancel", False)]


def plan(draw: random.Random, number: int) -> Plan | None:
    """Return the run's input, or None if the number belongs to another kind of run."""
    if workflow := _HANGING.get(number % 1000):
        return {"workflow": workflow}
    is_async = number % 2 == 0
    grower = trees.Grower(draw, is_async)
    if is_slow(number):
        operations = grower.slow_steps()
    elif number % 200 in _LONG:
        operations = grower.many_waits()
    else:
        return None
    return {"workflow": "tasks" if is_async else "branches", "operations": operations, "fails": False}


def is_slow(number: int) -> bool:
    return number % 200 in _SLOW and number % 1000 not in _HANGING
