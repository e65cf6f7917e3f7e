"""The database's clock, read with as few queries as possible."""

import math
import time

from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable import db, instants, waiting
from django_durable.db import clock
from django_durable.runs.leases import Claim

# For this many seconds after a reading, the process's own clock is trusted to run at the same rate.
_TRUSTED_SECONDS = 0.1


class Clock:
    """Tells a pass the time, in microseconds. A method may make a query, so call it under `Pass.engine_queries()`."""

    def __init__(self, claim: Claim, connection: BaseDatabaseWrapper) -> None:
        self._connection = connection
        self.last_reading = claim.run.now
        self._asked_at = claim.lease.asked_at

    def now(self) -> int:
        """Read the database's clock."""
        asked_at = time.monotonic()
        self.last_reading = clock.local_reading(self._connection) or waiting.call_blocking(db.now)
        self._asked_at = asked_at
        return self.last_reading

    def estimate(self) -> int:
        """Estimate the time without a query. The estimate may be ahead of the real time, but not behind it."""
        local = clock.local_reading(self._connection)
        return local or self.last_reading + math.ceil((time.monotonic() - self._asked_at) * instants.SECOND)

    def now_or_later(self) -> int:
        """Return the time or slightly later, which is enough to start a timer that must never fire early."""
        return self.now() if time.monotonic() - self._asked_at > _TRUSTED_SECONDS else self.estimate()

    def has_come(self, moment: int) -> bool:
        """Return whether `moment` has been reached. Read the clock only if the last reading does not show that."""
        return moment <= self.last_reading or moment <= self.now()
