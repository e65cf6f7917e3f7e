"""Finds connections on which the server has gone silent, and closes them so that their queries fail instead of hanging.

No timeout can tell a dead connection from a long query or a wait for a lock, and a proxy answers TCP keepalives itself.
So when a query has gone unanswered for a while, the worker opens a new connection and asks the server whether it is
working on that query.
"""

import threading
from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

from django_durable.db import drivers, faults
from django_durable.log import logger
from django_durable.worker.connection_pool import ConnectionPool
from django_durable.worker.watched_connections import WatchedConnection, connected_wrappers

# Ask the server about a query once it has been seen unanswered this many times, and as often again after that.
_LOOKS = 3
_ACTIVE_PIDS = """
    SELECT pid FROM pg_stat_activity WHERE pid = ANY(%s) AND (
        state_change > clock_timestamp() - make_interval(secs => %s)
        OR (state NOT LIKE 'idle%%' AND (wait_event_type IS DISTINCT FROM 'Client' OR query ~* '^\\s*copy')))"""
_TERMINATE = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE pid = ANY(CAST(%s AS integer[])) AND usename = session_user AND datname = current_database()"""


class _Query(NamedTuple):
    """Identifies one query in progress on one connection."""

    wrapper: WatchedConnection
    raw: Any
    uses: int
    call: object

    @property
    def is_unanswered(self) -> bool:
        if self.wrapper.uses != self.uses or drivers.state_of(self.raw) != drivers.ACTIVE:
            return False
        call = drivers.waiting_call(self.raw)
        return not drivers.is_psycopg3(self.raw) or (call is not None and call is self.call)


class DeadConnections:
    def __init__(self, pool: ConnectionPool, interval: float) -> None:
        self._pool = pool
        self._interval = interval
        self._seen: dict[_Query, int] = {}

    def look(self) -> None:
        """Check for unanswered queries, and ask the server about the slow ones in another thread.

        Call this every `interval`. It counts calls and not seconds, so a process that was frozen suspects nothing.
        """
        queries = [
            _Query(each, raw, each.uses, drivers.waiting_call(raw))
            for each in {*list(self._pool.lent), *connected_wrappers()}
            if each.vendor == "postgresql" and (raw := each.being_checked or each.connection) is not None
        ]
        self._seen = {each: self._seen.get(each, 0) + 1 for each in queries if each.is_unanswered}
        for alias in {each.wrapper.alias for each, looks in self._seen.items() if looks > _LOOKS}:
            slow = [each for each, looks in self._seen.items() if looks > 1 and each.wrapper.alias == alias]
            self._seen.update(dict.fromkeys(slow, 1))
            threading.Thread(
                target=self._disconnect_dead, args=[alias, slow], name="durable-inquiry", daemon=True
            ).start()

    def _disconnect_dead(self, alias: str, slow: Sequence[_Query]) -> None:
        """Disconnect the slow queries that the server is not working on, and drain the pools."""
        active = self._still_active(alias, slow)
        if active is None:
            # The server cannot say, so judge by the worker's own statements, which are never slow for long.
            silent = list(slow) if any(each.wrapper.is_own and each.is_unanswered for each in slow) else []
        else:
            silent = [each for each in slow if each not in active]
        silent = [each for each in silent if each.is_unanswered]
        if silent:
            self._pool.drain()
            self._pool.drain_django_pool(alias)
            for each in silent:
                drivers.disconnect(each.raw)
            # This comes last, since a log handler may hold its lock while it waits on one of those connections.
            logger.warning("The database %r has gone silent on %d connections. Replacing them.", alias, len(silent))

    def _still_active(self, alias: str, slow: Sequence[_Query]) -> list[_Query] | None:
        """Return the queries that the server is working on, and terminate the sessions of the others.

        Return None if the server is reachable but cannot say, and an empty list if asking fails in any other way.
        """
        asker = self._pool.wrapper(alias, own=True)
        try:
            pids = {each: each.raw.info.backend_pid for each in slow if each.is_unanswered}
            # Connect without assuming a role, since a role sees only its own sessions. This connection is watched too.
            with closing(asker.Database.connect(**asker.get_connection_params())) as raw:  # type: ignore[attr-defined]
                raw.autocommit = True
                asker.connection = drivers.watched(raw)
                self._pool.lent.add(asker)
                if not drivers.is_direct(raw):
                    return None
                found = {pid for (pid,) in drivers.run(raw, _ACTIVE_PIDS, [list(pids.values()), self._interval / 2])}
                # End the dead sessions. Otherwise they keep their locks, and a step that runs again would wait for
                # them.
                drivers.run(
                    raw, _TERMINATE, [[pid for each, pid in pids.items() if pid not in found and each.is_unanswered]]
                )
            return [each for each, pid in pids.items() if pid in found]
        except asker.Database.Error as error:  # type: ignore[attr-defined]
            return None if faults.is_too_many_connections(error) else []
        finally:
            self._pool.lent.discard(asker)
