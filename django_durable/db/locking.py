"""Transactions in which the engine holds a run's row, and how it gets out of others' way."""

from collections.abc import Iterator
from contextlib import contextmanager

from django_durable import conf, log
from django_durable.db import drivers, sessions
from django_durable.db.connections import connection, transaction
from django_durable.names import digest


@contextmanager
def engine_transaction() -> Iterator[None]:
    """One of the engine's own, which runs no code of users and so is never idle for long."""
    outermost = not connection().in_atomic_block
    with log.held_back(), transaction():
        if outermost:
            set_transaction_timeouts(lock_timeout=_lease_in_milliseconds() // 3)
        yield


def set_transaction_timeouts(lock_timeout: int = 0) -> None:
    """For the rest of this transaction: have no limit but `lock_timeout`, and lose the session if we vanish.

    A host that dies before its COMMIT arrives leaves its session open, and the run's row locked, for hours.
    """
    current = connection()
    if current.vendor == "postgresql":
        settings: dict[str, object] = {
            "statement_timeout": 0,
            "lock_timeout": lock_timeout,
            "idle_in_transaction_session_timeout": _lease_in_milliseconds(),
        }
        if (session := sessions.of(current)) and session.durability:
            settings["synchronous_commit"] = session.durability
        _command(";".join(f"SET LOCAL {name} = '{value}'" for name, value in settings.items()))


def wait_briefly_for_locks() -> None:
    """For the rest of a session that renews leases, which a locked table must not keep it from."""
    current = connection()
    if current.vendor == "postgresql":
        with current.wrap_database_errors:
            # Through a pooler the setting would reach others' sessions.
            if drivers.is_direct(current.connection):
                _command(f"SET lock_timeout = {_lease_in_milliseconds() // 6}")


def _lease_in_milliseconds() -> int:
    return min(round(conf.get().lease.total_seconds() * 1000), 2**31 - 1)


def mark_atomic_step(run_id: str, lease: str) -> None:
    """Mark this transaction as an atomic step of the run. Users' code may idle for any time, so it is not braced."""
    _command(f"SET LOCAL application_name = '{_signature(run_id)}{lease[:8]}'")


def evict_earlier_steps(run_id: str, lease: str) -> None:
    """End what an earlier holder of the run left of an atomic step. It can never commit, but its locks would stay."""
    # A role may end only its own sessions, and these are the login role's, whichever it has assumed.
    _command(
        "SET LOCAL ROLE NONE; SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
        f"WHERE starts_with(application_name, '{_signature(run_id)}') AND right(application_name, 8) <> '{lease[:8]}' "
        "AND datname = current_database() AND usename = session_user"
    )


def is_blocking_others() -> bool:
    """Whether another transaction is waiting for this one."""
    return _command("SELECT 1 FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid))") > 0


def _signature(run_id: str) -> str:
    return f"django_durable step {digest(run_id)} "


def _command(sql: str) -> int:
    current = connection()
    if current.vendor != "postgresql":
        return 0
    current.ensure_connection()
    with current.wrap_database_errors:
        return drivers.command(current.connection, sql)
