"""What each run does, and what is done to it. Both follow from the seed and the run's number."""

import random
from typing import Any

from chaos import limit_plans, trees

_WEIGHTS = {
    "step": 5,
    "flaky": 1,
    "atomic": 5,
    "sleep": 3,
    "wait": 4,
    "bounded": 4,
    "approval": 1.5,
    "webhook": 1.5,
    "child": 0.7,
    "map": 0.4,
}
# In a row, with branches, async, and under limits.
_WORKFLOWS = ["planned", "planned", "branches", "tasks", "limited"]


def plan(seed: int, number: int) -> dict[str, Any]:
    """The run's input: operations, each with a number of milliseconds, and how it ends."""
    draw = random.Random(f"{seed}:{number}")
    workflow = draw.choice(_WORKFLOWS)
    if workflow == "limited":
        return limit_plans.plan(draw, number)
    operations: list[Any]
    if workflow == "planned":
        kinds = draw.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=draw.randint(2, 6))
        operations = [[kind, draw.randint(1, 400)] for kind in kinds]
    else:
        operations = trees.Grower(draw, is_async=workflow == "tasks").tree()
    return {"workflow": workflow, "operations": operations, "fails": draw.random() < 0.08}


def script(seed: int, number: int) -> list[tuple[str, Any]]:
    """The sender's actions for the run, in order. A signal's token is the run's id and then its lane."""
    draw, planned = random.Random(f"{seed}:{number}:sender"), plan(seed, number)
    if planned["workflow"] in limit_plans.WORKFLOWS:
        return [("start", None), *limit_plans.script(draw, planned)]
    if in_a_row := planned["workflow"] == "planned":
        calls = [(kind, "") for kind, _ in planned["operations"]]
    else:
        calls = [(each["kind"], each["lane"]) for each in trees.calls(planned["operations"])]
        draw.shuffle(calls)
    actions: list[tuple[str, Any]] = []
    seen = {"approval": 0, "webhook": 0}
    for kind, lane in calls:
        if kind in ("wait", "bounded"):
            # Some senders keep their transaction open while the run parks.
            actions.append(("signal", (lane, draw.choice([0] * 9 + [0.05]))))
        elif kind in seen:
            actions.append((kind, seen[kind]))
            seen[kind] += 1
    if draw.random() < 0.1:
        actions.append(("signal", ("", 0)))
    if draw.random() < (0.12 if in_a_row else 0.2):
        actions[draw.randint(0, len(actions)) :] = [("cancel", draw.random() < 0.5)]
    return [("start", None), *actions]


def run_id(number: int) -> str:
    return f"run-{number}"
