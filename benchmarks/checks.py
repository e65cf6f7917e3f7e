"""How a trial refuses to give figures for work that was not done."""

import time
from collections.abc import Callable

PATIENCE = 120.0


class TrialFailed(Exception):
    pass


def expect(actual: object, expected: object, what: str) -> None:
    if actual != expected:
        raise TrialFailed(f"{what}: expected {expected!r:.200}, found {actual!r:.200}")


def wait_until(condition: Callable[[], bool], what: str, *, every: float, patience: float = PATIENCE) -> None:
    deadline = time.monotonic() + patience
    while not condition():
        if time.monotonic() > deadline:
            raise TrialFailed(f"gave up after {patience:.0f} s waiting for {what}")
        time.sleep(every)
