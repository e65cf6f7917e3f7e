"""The clock, locks and hand-written SQL, for PostgreSQL and for SQLite.

The lock order, for every transaction in this package:

1. A run's row, then what belongs to it: checkpoints, waiters, approvals, events, turns. Whoever changes those
   holds that row, so it is the only lock there is to think about. A parent comes before its children.
2. The locks of topics, by name.
3. Subscribers and buffered signals.

A limit's line has a lock too, which nothing ever waits for. Admission takes it, and then only rows that are free.

An atomic step comes to its run's row last, after whatever its code has locked, so it never waits there: it looks
again and again, and rolls back if it is in someone's way.

Whoever else would go against this order, or must not wait at all, uses SKIP LOCKED and has a way to come back:
a sender buffers its signal, the router leaves it unrouted, a run that wants another run's waiter tries
again, and the worker passes the row by.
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
