"""Reads and writes the progress of one call of a step, on the connection of the attempt that asks."""

import asyncio
from typing import Any

from django.db import connections, transaction

from django_durable import bounds, db
from django_durable.db import locking, sessions
from django_durable.db.fields import stored_text
from django_durable.engine.history import Entry
from django_durable.engine.journal import LeaseLost
from django_durable.engine.passes import Pass
from django_durable.errors import ConfigError, PayloadTooLargeError
from django_durable.features.progress.models import SavedProgress
from django_durable.payloads import UNTYPED
from django_durable.runs import claims, run_sql

# The claim's column that is not None if any step of the run has saved progress. A pass that saves sets it too.
HAS_PROGRESS = "has_progress"


class CallProgress:
    """Implements `ProgressStore` for one attempt."""

    def __init__(self, current: Pass, entry: Entry, step: str) -> None:
        self._pass = current
        self._key = {"run_id": entry.run_id, "step": step}
        self._name = entry.name
        self._path = entry.call_path
        self._about = f'The progress of step "{entry.name}"'
        self._text = "null"
        # The latest save was part of the step's own transaction, which may have been rolled back since.
        self._is_in_doubt = False

    def load(self) -> None:
        with sessions.for_engine(db.connection()):
            texts = SavedProgress.objects.filter(**self._key).values_list(stored_text("value"), flat=True)
            self._text = texts.first() or "null"

    def read(self) -> Any:
        if self._is_in_doubt and not _is_in_coroutine():
            self.load()
        return UNTYPED.decode(self._text, self._about)

    def save(self, value: Any) -> None:
        self._check_caller()
        text = UNTYPED.encode(value, self._about)
        if len(text) > bounds.PROGRESS_BYTES:
            raise PayloadTooLargeError(
                f"{self._about} is {len(text):,} bytes; the limit is {bounds.PROGRESS_BYTES:,}. "
                "Save a position, such as the last id that was done."
            )
        lease = self._pass.claim.lease
        self._is_in_doubt = db.in_transaction()
        self._pass.run.feature_columns[HAS_PROGRESS] = 1
        with sessions.for_engine(db.connection()), locking.TransactionTimeouts() as timeouts, db.transaction():
            if not self._is_in_doubt:
                timeouts.set()
            locked = run_sql.lock(**lease.fence())
            if not locked:
                raise LeaseLost
            columns = {"value": text, "saved_at": locked[0][1]}
            if not SavedProgress.objects.filter(**self._key).update(**columns):
                SavedProgress.objects.create(**self._key, **columns, name=self._name, path=self._path)
            # The heartbeat skips a locked run, and a step that saves often would keep it from ever renewing the lease.
            claims.renew([lease])
        self._text = text

    def _check_caller(self) -> None:
        """Raise ConfigError where a save would block the event loop, or commit before the work that it describes."""
        if _is_in_coroutine():
            raise ConfigError(
                f'Step "{self._name}" called save_progress() in a coroutine. '
                "Write `await current_step().asave_progress(value)`."
            )
        for each in connections.all(initialized_only=True):
            if each.in_atomic_block and each.alias != db.alias() and _is_in_own_transaction(each.alias):
                raise ConfigError(
                    f'Step "{self._name}" saved its progress inside a transaction on {each.alias!r}, which may yet be '
                    "rolled back. Save it after the atomic() block."
                )


def _is_in_coroutine() -> bool:
    return asyncio._get_running_loop() is not None


def _is_in_own_transaction(alias: str) -> bool:
    """Return whether a transaction is open on this database, apart from the one that Django wraps around a test."""
    try:
        with transaction.atomic(alias, savepoint=False, durable=True):
            return False
    except RuntimeError:
        return True
