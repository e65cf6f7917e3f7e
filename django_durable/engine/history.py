"""A run's checkpoints in memory, which a pass replays and adds to."""

import json
import threading
from collections import deque
from dataclasses import dataclass
from functools import partial
from itertools import chain, starmap
from operator import attrgetter

from django_durable import bounds, conf, waiting
from django_durable.db import columns
from django_durable.runs import run_sql
from django_durable.runs.checkpoint_model import OPEN, SETTLED
from django_durable.runs.leases import Snapshot

NEW = "new"

_result = attrgetter("result")
_error = attrgetter("error")


@dataclass(slots=True)
class Entry:
    """A checkpoint in memory. Its values stay JSON text, because a replay decodes only what it returns."""

    run_id: str
    # 0 for a branch's call until it is first written.
    position: int
    kind: str
    name: str
    status: str = NEW
    result: str | None = None
    error: str | None = None
    token: str | None = None
    detail: str | None = None
    attempts: int = 0
    wake_at: int | None = None
    # Identifies the call (see `call_paths.py`). For a new call outside branches this is its number, which is not stored
    # if it equals the position.
    path: str | int | None = None
    # Among branches, the outcome's place in the order in which the workflow was given outcomes.
    seen: int | None = None
    # Among branches, the `seen` of the latest outcome that the workflow had been given when the call began.
    began_after: int | None = None
    stamp: str | None = None
    # For a call that is not settled: its number, from 1, among its branch's calls of that kind and name.
    number: int = 0
    # The exception of the step's latest attempt in this pass.
    raised: BaseException | None = None

    @property
    def call_path(self) -> str:
        """The call's path as text, which is its position if it has no other. `Checkpoint.call_path` is the same."""
        return str(self.path or self.position)

    @property
    def has_changes(self) -> bool:
        """Whether the step changed the workflow's objects. A text search saves a replay from parsing every detail."""
        return '"changed":' in (self.detail or "")

    def identity_columns(self) -> run_sql.Row:
        """Return the columns that identify the call."""
        path = None if self.path in (None, self.position) else str(self.path)
        return {"position": self.position, "kind": self.kind, "name": self.name, "path": path}


class History:
    """Hands out the recorded checkpoints as the replay asks for them, and gives new checkpoints their positions."""

    def __init__(self, entries: list[Entry]) -> None:
        # The checkpoints that existed when the pass began.
        self.loaded = entries
        # The checkpoints that the replay has not taken yet, by path, in the order of their positions.
        self._unused = {_key(each) if each.path else each.position: each for each in entries if each.kind != "undo"}
        self._undo = deque(each for each in entries[len(self._unused) :] if each.kind == "undo")
        self._by_seen: deque[Entry] | None = None
        self._last_seen: int | None = None
        self._last_cancelled = max([each.seen or 0 for each in entries if each.status == "cancelled"], default=0)
        self._bytes_read: int | None = None
        self._bytes_written = 0
        self._lock = threading.Lock()
        self.length = entries[-1].position if entries else 0

    def take(self, path: str | int) -> Entry | None:
        """Return the checkpoint at this path, if there is one, and mark it as used."""
        return self._unused.pop(path, None)

    def peek(self, path: str | int) -> Entry | None:
        """Return the unused checkpoint at this path, if there is one, and leave it unused."""
        return self._unused.get(path)

    def take_undo(self) -> Entry | None:
        """Return the next recorded undo step, if there is one, and mark it as used."""
        return self._undo.popleft() if self._undo else None

    def skip_to_undo(self) -> None:
        """Drop the unused checkpoints, except undo steps. A cancel stops the replay before those that it closed."""
        self._unused.clear()

    @property
    def is_spent(self) -> bool:
        """Whether the replay has taken every recorded checkpoint."""
        return not (self._unused or self._undo)

    @property
    def unused(self) -> Entry | None:
        """The first checkpoint that the replay has not taken, if there is one."""
        return next(iter(self._unused.values() or self._undo), None)

    def next_recorded_delivery(self) -> Entry | None:
        """Return the unused branch outcome that the workflow was given first, if there is one."""
        if self._by_seen is None:
            self._by_seen = deque(sorted((each for each in self.loaded if each.seen), key=lambda e: e.seen or 0))
        while self._by_seen and _key(self._by_seen[0]) not in self._unused:
            self._by_seen.popleft()
        return self._by_seen[0] if self._by_seen else None

    def allocate_delivery_order(self, at_least: int) -> int:
        """Allocate and return the `seen` of a new outcome."""
        if self._last_seen is None:
            self._last_seen = max((each.seen or 0 for each in self.loaded), default=0)
        self._last_seen = max(self._last_seen + 1, at_least)
        return self._last_seen

    def shows_work_after(self, seen: int) -> bool:
        """Return whether an earlier pass went on working after the workflow was given the outcome with this `seen`."""
        has_begun_call = any(each.began_after is not None and each.began_after >= seen for each in self.loaded)
        has_left_branches = bool(self._undo) or any(each.seen is None for each in self._unused.values())
        return has_begun_call or has_left_branches or self._last_cancelled > seen

    def assign_position(self, entry: Entry) -> None:
        """Give a checkpoint its position, just before its first write. An atomic step's thread may call this too."""
        if not entry.position:
            with self._lock:
                entry.position = self.length + 1
                self.length = entry.position

    def note_written(self, entry: Entry) -> None:
        """Update the history's size and length for a checkpoint that has been written."""
        self._bytes_written += len(entry.result or "") + len(entry.error or "")
        # This happens only outside branches, where a call gets its position without `assign_position()`.
        if entry.position > self.length:
            self.length = entry.position

    def refresh_last(self, entry: Entry) -> bool:
        """Reload an open wait into `entry`, and return True.

        Return False instead unless the wait is still the last checkpoint, and is either open or completed.
        """
        rows = waiting.call_blocking(run_sql.history, run_id=entry.run_id, since=entry.position)
        if len(rows) != 1:
            return False
        stored = Entry(entry.run_id, *rows[0])
        if stored.status not in ("waiting", "completed"):
            return False
        if (stored.kind, stored.name) != (entry.kind, entry.name):
            return False
        entry.status = stored.status
        entry.result = stored.result
        entry.token = stored.token
        entry.detail = stored.detail
        entry.wake_at = stored.wake_at
        self.note_written(entry)
        return True

    @property
    def size(self) -> int:
        """The approximate size in bytes of the results and errors so far."""
        if self._bytes_read is None:
            self._bytes_read = sum(map(len, filter(None, chain(map(_result, self.loaded), map(_error, self.loaded)))))
        return self._bytes_read + self._bytes_written


def size_limit() -> int:
    """Return how many bytes a history may have. A pass holds them all in memory."""
    return bounds.STORED_HISTORY_BYTES if conf.get().storage else bounds.HISTORY_BYTES


def _key(entry: Entry) -> str | int:
    """Return the path by which a replay looks up the checkpoint: a number outside branches, and text within them."""
    path = str(entry.path or entry.position)
    return int(path) if path.isdigit() else path


def _decrypt(entries: list[Entry]) -> None:
    """Replace what the columns hold with the values' text. The claim leaves that to the pass, as it may fail."""
    for each in entries:
        each.result = columns.from_column(each.result)
        each.error = columns.from_column(each.error)
        each.detail = columns.from_column(each.detail)


def load(run: Snapshot, *, claimed: bool) -> History:
    """Return the run's history: from the snapshot if its checkpoints can be trusted, or else from the table."""
    if not run.last:
        return History([])
    entries = [Entry(run.run_id, *row) for row in sorted(json.loads(run.checkpoints or "[]"))]
    # A claim reads the checkpoints before it locks the run. A sender, a cancel or the previous lease holder may have
    # written since.
    may_be_stale = claimed and (run.crashes or run.cancelling or run.rewind_state)
    if len(entries) == run.last.position and not may_be_stale:
        last = entries[-1]
        if last.seen is not None:
            # With branches, any checkpoint may be open, and not only the last.
            is_trusted = not any(each.status in OPEN for each in entries)
        else:
            if claimed and last.status == "sleeping" and last.wake_at is not None and last.wake_at <= run.now:
                # The claim has completed this sleep in the table.
                last.status = "completed"
            is_trusted = last.status in SETTLED
        if is_trusted or not claimed:
            _decrypt(entries)
            return History(entries)
    rows = waiting.call_blocking(run_sql.history, run_id=run.run_id, since=0)
    return History(list(starmap(partial(Entry, run.run_id), rows)))
