"""Finds connections on which the server has gone silent, and cuts them, so that their queries fail instead of hanging.

No timeout can tell those from a long query or a wait for a lock, and a proxy answers TCP's keepalives itself. So when
a query has gone unanswered for a while, the server is asked on a new connection whether it is working on it.
"""

import threading
from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

from django_durable.db import drivers, faults
from django_durable.log import logger
from django_durable.worker.connection_pool import ConnectionPool, PooledConnection

# A query is asked about once it has been seen unanswered this many times, and as often again after that.
_LOOKS = 3
_AT_WORK = """
    SELECT pid FROM pg_stat_activity WHERE pid = ANY(%s) AND (
        state_change > clock_timestamp() - make_interval(secs => %s)
        OR (state NOT LIKE 'idle%%' AND (wait_event_type IS DISTINCT FROM 'Client' OR query ~* '^\\s*copy')))"""
_END = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE pid = ANY(CAST(%s AS integer[])) AND usename = session_user AND datname = current_database()"""


class _Query(NamedTuple):
    wrapper: PooledConnection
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
        """Call it every `interval`. It counts looks and not seconds, so a process that was frozen suspects nothing."""
        queries = [
            _Query(each, raw, each.uses, drivers.waiting_call(raw))
            for each in list(self._pool.lent)
            if each.vendor == "postgresql" and (raw := each.on_trial or each.connection) is not None
        ]
        self._seen = {each: self._seen.get(each, 0) + 1 for each in queries if each.is_unanswered}
        for alias in {each.wrapper.alias for each, looks in self._seen.items() if looks > _LOOKS}:
            slow = [each for each, looks in self._seen.items() if looks > 1 and each.wrapper.alias == alias]
            self._seen.update(dict.fromkeys(slow, 1))
            threading.Thread(target=self._inquire, args=[alias, slow], name="durable-inquiry", daemon=True).start()

    def _inquire(self, alias: str, slow: Sequence[_Query]) -> None:
        at_work = self._at_work(alias, slow)
        if at_work is None:
            # With no word from the server, the worker's own statements decide. They are never slow for long.
            silent = list(slow) if any(each.wrapper.is_own and each.is_unanswered for each in slow) else []
        else:
            silent = [each for each in slow if each not in at_work]
        if silent := [each for each in silent if each.is_unanswered]:
            logger.warning("The database %r has gone silent on %d connections. Replacing them.", alias, len(silent))
            self._pool.drain()
            self._pool.drain_pool(alias)
            for each in silent:
                drivers.disconnect(each.raw)

    def _at_work(self, alias: str, slow: Sequence[_Query]) -> list[_Query] | None:
        """Those that the server is working on. None if it is there, but cannot say."""
        asker = self._pool.wrapper(alias, own=True)
        try:
            pids = {each: each.raw.info.backend_pid for each in slow if each.is_unanswered}
            # With no role assumed, since a role sees only its own sessions. It is watched like the others.
            with closing(asker.Database.connect(**asker.get_connection_params())) as raw:  # type: ignore[attr-defined]
                raw.autocommit, asker.connection = True, drivers.watched(raw)
                self._pool.lent.add(asker)
                if not drivers.is_direct(raw):
                    return None
                found = {pid for (pid,) in drivers.run(raw, _AT_WORK, [list(pids.values()), self._interval / 2])}
                # The server would keep their locks, and a step that runs again would wait for its own ghost.
                drivers.run(raw, _END, [[pid for each, pid in pids.items() if pid not in found and each.is_unanswered]])
            return [each for each, pid in pids.items() if pid in found]
        except asker.Database.Error as error:  # type: ignore[attr-defined]
            return None if faults.is_refusal_for_room(error) else []
        finally:
            self._pool.lent.discard(asker)
