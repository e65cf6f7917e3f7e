"""Timeouts and lock handling for the transactions in which the engine locks a run's row."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from django_durable import conf, log
from django_durable.db import drivers, faults, sessions
from django_durable.db.connections import connection, transaction
from django_durable.names import digest


@contextmanager
def engine_transaction(lock_timeout: int = 0) -> Iterator[None]:
    """Open a transaction for the engine's own work, which runs no user code and so is never idle for long.

    Log records are delayed until the block ends. An outermost transaction waits for a lock for `lock_timeout`
    milliseconds, or by default for a third of a lease.
    """
    outermost = not connection().in_atomic_block
    with log.held_back(), TransactionTimeouts() as timeouts, transaction():
        if outermost:
            timeouts.set(lock_timeout or _lease_in_milliseconds() // 3)
        yield


class TransactionTimeouts:
    """A block around a transaction that ends with the engine's own work. Call `set` where that work begins.

    From then on no user code runs. So if the session times out for being idle, the network or the worker has stalled.
    """

    def __init__(self) -> None:
        self._are_set = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and self._are_set:
            faults.blame_idle_timeout_on_database(error)

    def set(self, lock_timeout: int = 0) -> None:
        _set_transaction_timeouts(lock_timeout)
        self._are_set = True


def _set_transaction_timeouts(lock_timeout: int) -> None:
    """Set PostgreSQL's timeouts for the rest of this transaction. `lock_timeout` is in milliseconds; 0 means none.

    Statements get no timeout, and the server ends the session if it stays idle for a whole lease. Otherwise a host that
    dies before its COMMIT arrives would leave its session open, and the run's row locked, for hours.

    If user code may have changed synchronous_commit, its original value is restored for this transaction too.
    """
    wrapper = connection()
    if wrapper.vendor == "postgresql":
        settings: dict[str, object] = {
            "statement_timeout": 0,
            "lock_timeout": lock_timeout,
            "idle_in_transaction_session_timeout": _lease_in_milliseconds(),
        }
        session = sessions.of(wrapper)
        if session and session.durability:
            settings["synchronous_commit"] = session.durability
        _command(";".join(f"SET LOCAL {name} = '{value}'" for name, value in settings.items()))


def set_session_lock_timeout() -> None:
    """Limit this session's lock waits to a sixth of a lease, so that a locked table cannot stop it renewing leases."""
    wrapper = connection()
    if wrapper.vendor == "postgresql":
        with wrapper.wrap_database_errors:
            # Behind a connection pooler, the setting would leak into other clients' sessions.
            if drivers.is_direct(wrapper.connection):
                _command(f"SET lock_timeout = {_lease_in_milliseconds() // 6}")


def _lease_in_milliseconds() -> int:
    return min(round(conf.get().lease.total_seconds() * 1000), 2**31 - 1)


def mark_atomic_step(run_id: str, lease: str) -> None:
    """Label this transaction as an atomic step of the run, so that `evict_earlier_steps` can find it.

    No idle timeout is set, because the step's code may be idle for any length of time.
    """
    _command(f"SET LOCAL application_name = '{_application_name_prefix(run_id)}{lease[:8]}'")


def evict_earlier_steps(run_id: str, lease: str) -> None:
    """Terminate any session that is still in an atomic step of this run under another lease.

    Such a step can never commit, but it would keep its locks.
    """
    # A role may terminate only its own sessions. These belong to the login role, so drop any assumed role first.
    _command(
        "SET LOCAL ROLE NONE; SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
        f"WHERE starts_with(application_name, '{_application_name_prefix(run_id)}') "
        f"AND right(application_name, 8) <> '{lease[:8]}' "
        "AND datname = current_database() AND usename = session_user"
    )


def is_blocking_others() -> bool:
    """Return whether another transaction is waiting for a lock that this one holds."""
    return _command("SELECT 1 FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid))") > 0


def _application_name_prefix(run_id: str) -> str:
    return f"django_durable step {digest(run_id)} "


def _command(sql: str) -> int:
    """Run SQL on PostgreSQL and return the last statement's row count. On SQLite, do nothing and return 0."""
    wrapper = connection()
    if wrapper.vendor != "postgresql":
        return 0
    wrapper.ensure_connection()
    with wrapper.wrap_database_errors:
        return drivers.command(wrapper.connection, sql)
