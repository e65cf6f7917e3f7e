"""A run's checkpoints, as a pass holds them."""

import json
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain, starmap
from operator import attrgetter

from django_durable.runs import run_sql
from django_durable.runs.checkpoint_model import OPEN, SETTLED
from django_durable.runs.leases import Snapshot

NEW = "new"

_result, _error = attrgetter("result"), attrgetter("error")


@dataclass(slots=True)
class Entry:
    """A checkpoint whose values are still JSON text: replay decodes only what it returns."""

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
    # For a new call outside branches, its count. That is left out of the row if it is also its position.
    path: str | int | None = None
    seen: int | None = None
    began_after: int | None = None
    stamp: str | None = None
    # Of a call that is not settled: which it is, from 1, among its branch's calls of that kind and name.
    number: int = 0
    # What its step's latest attempt in this pass raised.
    raised: BaseException | None = None

    @property
    def has_changes(self) -> bool:
        """Whether its step changed the workflow's objects. It spares a replay the parsing of every detail."""
        return '"changed":' in (self.detail or "")

    def place(self) -> run_sql.Row:
        """The columns that say which call it is."""
        path = None if self.path in (None, self.position) else str(self.path)
        return {"position": self.position, "kind": self.kind, "name": self.name, "path": path}


class History:
    """The checkpoints that the replay has not asked for yet, and where new ones go."""

    def __init__(self, entries: list[Entry]) -> None:
        # As they were when the pass began.
        self.loaded = entries
        # By path, in the order of their positions.
        self._unused = {_key(each) if each.path else each.position: each for each in entries if each.kind != "undo"}
        self._undo = deque(each for each in entries[len(self._unused) :] if each.kind == "undo")
        self._in_order: deque[Entry] | None = None
        self._last_seen: int | None = None
        self._last_cancelled = max([each.seen or 0 for each in entries if each.status == "cancelled"], default=0)
        self._bytes_read: int | None = None
        self._bytes_written = 0
        self._lock = threading.Lock()
        self.length = entries[-1].position if entries else 0

    def take(self, path: str | int) -> Entry | None:
        return self._unused.pop(path, None)

    def peek(self, path: str | int) -> Entry | None:
        return self._unused.get(path)

    def take_undo(self) -> Entry | None:
        return self._undo.popleft() if self._undo else None

    def skip_to_undo(self) -> None:
        """A cancel stops the replay short of the checkpoints that it closed."""
        self._unused.clear()

    @property
    def is_spent(self) -> bool:
        return not (self._unused or self._undo)

    @property
    def unused(self) -> Entry | None:
        return next(iter(self._unused.values() or self._undo), None)

    def next_seen(self) -> Entry | None:
        """Of the unused outcomes of branches, the one that the workflow saw first."""
        if self._in_order is None:
            self._in_order = deque(sorted((each for each in self.loaded if each.seen), key=lambda e: e.seen or 0))
        while self._in_order and _key(self._in_order[0]) not in self._unused:
            self._in_order.popleft()
        return self._in_order[0] if self._in_order else None

    def next_in_order(self, at_least: int) -> int:
        """The `seen` of a new outcome."""
        if self._last_seen is None:
            self._last_seen = max((each.seen or 0 for each in self.loaded), default=0)
        self._last_seen = max(self._last_seen + 1, at_least)
        return self._last_seen

    def shows_work_after(self, seen: int) -> bool:
        """Whether an earlier pass went on working once the workflow had been shown the outcome with this `seen`."""
        has_begun_call = any(each.began_after is not None and each.began_after >= seen for each in self.loaded)
        has_left_branches = bool(self._undo) or any(each.seen is None for each in self._unused.values())
        return has_begun_call or has_left_branches or self._last_cancelled > seen

    def place(self, entry: Entry) -> None:
        """Give a checkpoint its position, just before its first write. An atomic step's own thread may ask."""
        if not entry.position:
            with self._lock:
                entry.position = self.length = self.length + 1

    def note_written(self, entry: Entry) -> None:
        self._bytes_written += len(entry.result or "") + len(entry.error or "")
        # Only for a call outside branches, whose position is known before it has anything to write.
        if entry.position > self.length:
            self.length = entry.position

    def refresh_last(self, entry: Entry) -> bool:
        """Read an open wait again. False unless it is still the last checkpoint, and is open or has its signal."""
        rows = run_sql.history(run_id=entry.run_id, since=entry.position)
        if len(rows) != 1 or (stored := Entry(entry.run_id, *rows[0])).status not in ("waiting", "completed"):
            return False
        if (stored.kind, stored.name) != (entry.kind, entry.name):
            return False
        entry.status, entry.result, entry.token = stored.status, stored.result, stored.token
        entry.detail, entry.wake_at = stored.detail, stored.wake_at
        self.note_written(entry)
        return True

    @property
    def size(self) -> int:
        """About how many bytes it has by now."""
        if self._bytes_read is None:
            self._bytes_read = sum(map(len, filter(None, chain(map(_result, self.loaded), map(_error, self.loaded)))))
        return self._bytes_read + self._bytes_written


def _key(entry: Entry) -> str | int:
    path = str(entry.path or entry.position)
    return int(path) if path.isdigit() else path


def load(run: Snapshot, *, claimed: bool, before_query: Callable[[], None]) -> History:
    """The checkpoints that came with the snapshot if they can be trusted, or else those in the table."""
    if not run.last:
        return History([])
    entries = [Entry(run.run_id, *row) for row in sorted(json.loads(run.checkpoints or "[]"))]
    # A claim reads these before it has the run's row. A sender, a cancel or the last holder may have written since.
    if len(entries) == run.last.position and not (claimed and (run.crashes or run.cancelling or run.rewind_state)):
        last = entries[-1]
        if last.seen is not None:
            # With branches, any of them may be open.
            is_trusted = not any(each.status in OPEN for each in entries)
        else:
            if claimed and last.status == "sleeping" and last.wake_at is not None and last.wake_at <= run.now:
                # As the claim has recorded.
                last.status = "completed"
            is_trusted = last.status in SETTLED
        if is_trusted or not claimed:
            return History(entries)
    before_query()
    return History(list(starmap(partial(Entry, run.run_id), run_sql.history(run_id=run.run_id, since=0))))
