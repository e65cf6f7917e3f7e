"""Deletes the files to which no row refers. `db/files.py` says why that is safe.

No code that deletes or changes a row has to think of files: this finds the references in every table by itself.
"""

import threading
from typing import Any

from django.db import Error, connections, router
from django.db.models import Q

from django_durable import conf, db, instants
from django_durable.db import clock, files, indexes, locking
from django_durable.db.dialects import Dialect
from django_durable.errors import first_line, message_of
from django_durable.features.encryption import statements
from django_durable.features.encryption.models import FileFolder, StoredFile
from django_durable.log import logger
from django_durable.runs.batches import batches
from django_durable.runs.periodic_jobs import PeriodicJob, WorkerState

_INTERVAL = 60 * instants.SECOND
_PAGE_SIZE = 1000


def delete_unused() -> None:
    """Delete the listed files to which no row refers."""
    after = ""
    while page := statements.listed_files(after=after, limit=_PAGE_SIZE):
        unused = [reference for reference, is_used in page if not is_used]
        for reference in unused:
            files.delete(reference)
        # The rows go last, so that an interrupted cleanup is finished by the next.
        StoredFile.objects.filter(pk__in=unused).delete()
        after = page[-1][0]


def list_strays(now: int) -> None:
    """List the old files that a crash or a rollback has left unlisted, so that `delete_unused` finds them."""
    old = [each.reference for each in files.in_folder() if now - each.written_at > files.STRAY_AGE]
    for batch in batches(old):
        strays = set(batch).difference(StoredFile.objects.filter(pk__in=batch).values_list("pk", flat=True))
        if strays:
            # If a transaction that is still open has listed one of them, the insert waits for it or times out.
            with locking.engine_transaction():
                rows = [StoredFile(reference=each) for each in sorted(strays)]
                StoredFile.objects.bulk_create(rows, ignore_conflicts=True)


def _claim_if_due(field: str, now: int, interval: int) -> bool:
    """Return whether this process is to do a periodic job, because no process has begun it within `interval`.

    `field` is the folder's column that says when the job last began. If the job is due, the column is set to `now`.
    """
    # The time is in the future if the clock was set back.
    is_recent = Q(**{f"{field}__gt": now - interval, f"{field}__lt": now + interval})
    due = FileFolder.objects.exclude(is_recent)
    if not due.exists():
        return False
    with locking.engine_transaction():
        return bool(due.update(**{field: now}))


def _clean(*, only_if_due: bool) -> None:
    """Delete the unused files, and once an hour the strays. A fault is only logged: a later cleanup makes up for it."""
    try:
        now = db.now()
        if only_if_due and not _claim_if_due("cleaned_at", now, _INTERVAL):
            return
        delete_unused()
        if _claim_if_due("listed_at", now, files.STRAY_AGE):
            list_strays(now)
            delete_unused()
    except Error as error:
        logger.warning("Unused files could not be deleted, and will be later: %s", first_line(message_of(error)))


def clean_after_commit(*, only_if_due: bool = False) -> None:
    """Clean up once the caller's transaction has committed. Until then, its deletions could be rolled back."""
    if conf.get().storage is None:
        return
    if clock.override:
        # Under the test kit the commit never comes.
        _clean(only_if_due=only_if_due)
    else:
        db.connection().on_commit(lambda: _clean(only_if_due=only_if_due))


class CleanFiles(PeriodicJob):
    """Cleans up once a minute, and looks for strays once an hour. One process does so for all."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._began_at = 0

    def next_time_sql(self, sql: Dialect) -> str:
        return "NULL"

    def run_in_worker(self, now: int, next_time: int | None, worker: WorkerState) -> int | None:
        is_due = conf.get().storage and worker.trusts_clock and abs(now - self._began_at) >= _INTERVAL
        if is_due and not (self._thread and self._thread.is_alive()):
            self._began_at = now
            # A slow storage must not hold up the claims.
            self._thread = threading.Thread(target=_clean_in_thread, name="durable-files", daemon=True)
            self._thread.start()
        return None

    def before_tick(self, now: int) -> None:
        clean_after_commit(only_if_due=True)


def _clean_in_thread() -> None:
    try:
        _clean(only_if_due=True)
    finally:
        connections.close_all()


def index_references(app_config: Any, using: str, **kwargs: Any) -> None:
    """After `migrate`, index the references to files. No migration does, so that a site with no storage pays nothing.

    Without the indexes the cleanup is still right, but reads whole tables.
    """
    is_ours = app_config.label == "django_durable" and router.allow_migrate_model(using, StoredFile)
    if not (is_ours and conf.get().storage):
        return
    for table, column in statements.file_columns():
        indexes.ensure_partial_index(connections[using], table, column, statements.is_reference(column))
