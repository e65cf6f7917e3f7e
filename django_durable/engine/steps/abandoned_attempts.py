"""Counts the attempts that ran past their timeout and are still running, since Python cannot stop a thread."""

import threading
from collections import Counter

_lock = threading.Lock()
# The step's name for each attempt, keyed by a lock that is released when the attempt ends.
_attempts: dict["threading.Lock", str] = {}


def add(step: str, running: "threading.Lock") -> None:
    """Count an abandoned attempt until `running` is released."""
    with _lock:
        _attempts[running] = step


def still_running() -> Counter[str]:
    """Return how many abandoned attempts are still running, by step name."""
    with _lock:
        for ended in [each for each in _attempts if not each.locked()]:
            del _attempts[ended]
        return Counter(_attempts.values())
