"""Group commit: the passes' writes are handed to the poller, which makes all that are waiting in one statement."""

import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
from math import inf

from django_durable import instants
from django_durable.db.run_sql import FencedWrite, Row, finish
from django_durable.store.claims import Claim, Lease


class Write:
    __slots__ = ("_answered", "_next", "lease", "made", "row", "statement")

    def __init__(self, lease: Lease, statement: FencedWrite, row: Row) -> None:
        self.lease = lease
        self.statement = statement
        self.row = row
        self.made = False
        self._next: Write | None = None
        self._answered = threading.Lock()
        self._answered.acquire()

    def wait(self) -> bool:
        """Whether it has been committed."""
        self._answered.acquire()
        if self._next:
            self._next._answered.release()
        return self.made


def commit(writes: list[Write], current: Mapping[str, Claim]) -> None:
    """Answer every write, even if the database fails. Those not made are tried again by their own threads."""
    by_statement: dict[FencedWrite, list[Write]] = defaultdict(list)
    for write in writes:
        # A pass whose run this worker has since claimed again must not be answered for the newer one.
        if (newest := current.get(write.lease.run_id)) and newest.lease is write.lease:
            by_statement[write.statement].append(write)
    try:
        for statement, batch in by_statement.items():
            asked_at = time.monotonic()
            made = statement([write.row for write in batch])
            for write in batch:
                if write.lease.run_id in made:
                    write.made, write.lease.confirmed_at = True, asked_at
                    if statement is finish:
                        due_in = made[write.lease.run_id]
                        write.lease.due_again_at = inf if due_in is None else asked_at + due_in / instants.SECOND
    finally:
        # Each thread wakes the next. Woken all at once, they would spend their time contending for the GIL.
        for write, following in pairwise(writes):
            write._next = following
        if writes:
            writes[0]._answered.release()
