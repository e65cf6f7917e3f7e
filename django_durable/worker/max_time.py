"""`durable_worker --max-time`: decides when a worker has to begin stopping, in order to have stopped in time."""

# The part of the time that is kept for stopping, at least and at most.
_LEAST_RESERVE = 0.1
_MOST_RESERVE = 0.5


class MaxTime:
    """The time that a worker has. Moments are on the monotonic clock."""

    def __init__(self, now: float, seconds: float, start_up: float = 0) -> None:
        """`start_up` is how many of the seconds have passed. At most half count, so that some work is always done."""
        self._seconds = seconds - min(start_up, seconds / 2)
        self.ends_at = now + self._seconds

    def stop_at(self, longest_step: float) -> float:
        """Return when to start no more steps, so that one as long as the longest so far would still end in time."""
        reserve = _LEAST_RESERVE * self._seconds + longest_step
        return self.ends_at - min(reserve, _MOST_RESERVE * self._seconds)
