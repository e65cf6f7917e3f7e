"""Counts the attempts that ran past their timeout and are still running, since Python cannot stop a thread."""

import threading
from collections import Counter

from django_durable.waiting import Wakeup

_lock = threading.Lock()
# The step's name for each attempt, keyed by an event that is set when the attempt ends.
_attempts: dict[Wakeup, str] = {}


def add(step: str, ended: Wakeup) -> None:
    """Count an abandoned attempt until `ended` is set."""
    with _lock:
        _attempts[ended] = step


def still_running() -> Counter[str]:
    """Return how many abandoned attempts are still running, by step name."""
    with _lock:
        for ended in [each for each in _attempts if each.is_set]:
            del _attempts[ended]
        return Counter(_attempts.values())
