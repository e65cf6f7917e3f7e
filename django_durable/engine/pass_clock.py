"""The database's clock, read as seldom as a pass can."""

import math
import time

from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable import db, instants
from django_durable.db import clock
from django_durable.runs.leases import Claim

# For this long after a reading, the process's own clock is trusted to go at the same rate.
_FRESH = 0.1


class Clock:
    """Its methods may make a query, so call them under `Pass.engine_queries()`."""

    def __init__(self, claim: Claim, connection: BaseDatabaseWrapper) -> None:
        self._connection = connection
        self._reading, self._asked_at = claim.run.now, claim.lease.asked_at

    def now(self) -> int:
        asked_at = time.monotonic()
        self._reading, self._asked_at = db.now(), asked_at
        return self._reading

    def estimate(self) -> int:
        """With no query. It is late rather than early."""
        local = clock.local_reading(self._connection)
        return local or self._reading + math.ceil((time.monotonic() - self._asked_at) * instants.SECOND)

    def now_or_later(self) -> int:
        """For starting a timer, which must only never be early."""
        return self.now() if time.monotonic() - self._asked_at > _FRESH else self.estimate()

    def has_come(self, moment: int) -> bool:
        return moment <= self._reading or moment <= self.now()
