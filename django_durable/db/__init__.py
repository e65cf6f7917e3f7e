"""The clock, locks and hand-written SQL, for PostgreSQL and for SQLite.

The lock order, for every transaction in this package:

1. A run's row, then the rows that belong to the run: checkpoints, waiters, approvals, events and limit tickets.
   Code that changes these rows holds the run's row, so the run's lock is the only one to think about. A parent run
   comes before its children.
2. The locks of topics, by name.
3. Subscribers and buffered signals.

A limit queue has a lock too, but nothing ever waits for it. Admission takes that lock, and then only unlocked rows.

An atomic step locks its run's row last, after whatever its own code has locked. That breaks the order, so the step
never waits for the lock: it polls, and rolls back if it is blocking another transaction.

Any other code that would break the order, or must not wait at all, uses SKIP LOCKED and has a fallback: a sender
buffers its signal, the router leaves the signal unrouted, a run that wants another run's waiter tries again, and
the worker skips the row.
"""

from django_durable.db.clock import now
from django_durable.db.connections import alias, connection, in_transaction, transaction
from django_durable.db.faults import needs_tables
from django_durable.db.wakeups import notify

__all__ = [
    "alias",
    "connection",
    "in_transaction",
    "needs_tables",
    "notify",
    "now",
    "transaction",
]
