"""Attempts that ran past their timeout. Python cannot stop a thread, so these are counted until they end."""

import threading
from collections import Counter

_lock = threading.Lock()
# For each, a lock that is released when it ends, and its step's name.
_attempts: dict["threading.Lock", str] = {}


def add(step: str, running: "threading.Lock") -> None:
    with _lock:
        _attempts[running] = step


def still_running() -> Counter[str]:
    """How many there are of each step."""
    with _lock:
        for ended in [each for each in _attempts if not each.locked()]:
            del _attempts[ended]
        return Counter(_attempts.values())
