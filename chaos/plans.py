"""What each run does, and what is done to it. Both follow from the seed and the run's number."""

import random
from typing import Any

from chaos import limit_plans, scenes, trees, worker_plans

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
# In a row, with branches, async, under limits, and scenes.
_WORKFLOWS = ["planned", "planned", "branches", "tasks", "limited", "scene"]
# Of each 200 numbers, these are schedules and not runs. They come early, since each lasts for some seconds.
_OVERLAPS = {10: "skip", 11: "allow", 70: "allow", 71: "skip"}
_ANSWERS = ("approval", "webhook")
# The body of a callback that follows the one which its run reads.
SPARE = "spare"


def plan(seed: int, number: int) -> dict[str, Any]:
    """The run's input: operations, each with a number of milliseconds, and how it ends."""
    if overlap := _OVERLAPS.get(number % 200):
        return {"workflow": "recurring", "overlap": overlap}
    draw = random.Random(f"{seed}:{number}")
    if planned := worker_plans.plan(draw, number):
        return planned
    workflow = draw.choice(_WORKFLOWS)
    if workflow == "scene":
        return scenes.plan(draw, number)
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
    if planned["workflow"] == "recurring":
        return [("schedule", planned["overlap"]), ("unschedule", draw.choice([0, 0.05]))]
    if planned["workflow"] in worker_plans.HANGING_WORKFLOWS:
        return [("start", None), *worker_plans.HANGING_SCRIPT]
    for family in (limit_plans, scenes):
        if planned["workflow"] in family.WORKFLOWS:
            return [("start", None), *family.script(draw, planned)]
    if in_a_row := planned["workflow"] == "planned":
        calls = [(kind, "") for kind, _ in planned["operations"]]
    else:
        calls = [(each["kind"], each["lane"]) for each in trees.calls(planned["operations"])]
        draw.shuffle(calls)
    actions: list[tuple[str, Any]] = []
    seen = dict.fromkeys(_ANSWERS, 0)
    for kind, lane in calls:
        if kind in ("wait", "bounded"):
            # Some senders keep their transaction open while the run parks.
            actions.append(("signal", (lane, draw.choice([0] * 9 + [0.05]))))
        elif kind in seen:
            actions.append((kind, seen[kind]))
            seen[kind] += 1
    if draw.random() < 0.1:
        actions.append(("signal", ("", 0)))
    for _ in range(draw.choice([0] * 8 + [1, 2])):
        _add_rewind(draw, actions)
    if draw.random() < (0.12 if in_a_row else 0.2):
        actions[draw.choice(_gaps(actions)) :] = [
            ("cancel", draw.choice([None, None, True, False] if in_a_row else [True, False]))
        ]
    return [("start", None), *actions]


def _add_rewind(draw: random.Random, actions: list[tuple[str, Any]]) -> None:
    """Its argument is how far into the history it goes. Answers are given again, in case they were set aside."""
    at = draw.choice(_gaps(actions))
    cancel = [("cancel", draw.random() < 0.3)] if draw.random() < 0.25 else []
    answers = dict.fromkeys(each for each in actions[:at] if each[0] in _ANSWERS)
    actions[at:at] = [*cancel, ("rewind", draw.random()), *answers]


def _gaps(actions: list[tuple[str, Any]]) -> list[int]:
    """Where another action may go. Nothing parts a cancel from the rewind that takes it back."""
    return [at for at in range(len(actions) + 1) if not at or actions[at - 1][0] != "cancel"]


def run_id(number: int) -> str:
    return f"run-{number}"
