"""Tracks what each reader of a live address has been sent, and builds the server-sent events that it lacks."""

from collections.abc import Sequence
from typing import NamedTuple

from django_durable.features.streams import store
from django_durable.features.streams.store import LiveState, StreamCursor
from django_durable.payloads import dumps
from django_durable.runs.live_address import LiveAddress
from django_durable.runs.run_model import ENDED


class Reader:
    """One client's position in a run's stream, and the events that are ready to be sent to it."""

    def __init__(self, address: LiveAddress, after: int) -> None:
        self.address = address
        # None until the first poll.
        self.state: LiveState | None = None
        self.is_refused = False
        self.has_ended = False
        # The latest poll found chunks, and there may be more.
        self.is_behind = False
        # The client was already sent the end event, and has reconnected anyway, as a browser does.
        self.is_repeating = store.end_after(after) == after
        self._after = after
        self._first_batch = store.first_batch_after(after)
        self._sent_state: LiveState | None = None
        self._events: list[bytes] = []

    @property
    def is_done(self) -> bool:
        return self.is_refused or self.has_ended

    @property
    def has_news(self) -> bool:
        return self.is_done or bool(self._events)

    def collect(self) -> bytes:
        """Remove and return the events that are ready to be sent."""
        events = self._events
        self._events = []
        return b"".join(events)

    @property
    def cursor(self) -> StreamCursor:
        assert self.state
        return StreamCursor(self.address.run_id, self.state.began, self._first_batch, self._after)

    def receive_state(self, state: LiveState | None) -> None:
        """Take in the run's state. Refuse the reader if the run is gone, or is not the one that the address is for."""
        self.state = state
        if state is None or state.identity != self.address.identity:
            self.is_refused = True
            self.is_behind = False
        elif state.status not in ENDED:
            self.is_repeating = False
            self._queue_status(state)

    def receive_page(self, page: "_Page | None") -> None:
        """Queue a page's events or, if there is no page and the run has ended, the final status and the end event.

        The state is read before the page. So if the run had ended and there is no page, no more chunks will come.
        """
        self.is_behind = page is not None
        if page:
            self._events.append(page.events)
            self._after = page.after
            self._first_batch = page.first_batch
            self.is_repeating = False
        elif self.state and self.state.status in ENDED:
            self._queue_status(self.state)
            self._events.append(_event("end", {"status": self.state.status}, store.end_after(self._after)))
            self.has_ended = True

    def _queue_status(self, state: LiveState) -> None:
        """Queue a status event, unless the state is the one that was last sent."""
        if state != self._sent_state:
            self._sent_state = state
            self._events.append(_event("status", {"status": state.status, "progress": state.progress}))


class _Page(NamedTuple):
    """Encoded chunk events, and the `after` and `first_batch` of the cursor that follows them."""

    events: bytes
    after: int
    first_batch: int


def poll(readers: Sequence[Reader], *, refresh_states: bool = True) -> None:
    """Bring the readers up to date, with at most two queries. Readers at the same position share their events.

    Without `refresh_states`, a run's state is read only for a new reader or if the run had ended.
    """
    need_state = [each for each in readers if refresh_states or each.state is None or each.state.status in ENDED]
    states = store.states({each.address.run_id for each in need_state})
    for each in need_state:
        each.receive_state(states.get(each.address.run_id))
    cursors = {each: each.cursor for each in readers if not each.is_refused}
    pages = {}
    for cursor, (chunks, first_batch) in store.pages(list(set(cursors.values()))).items():
        events = b"".join(_event("chunk", chunk._asdict(), chunk.id) for chunk in chunks)
        pages[cursor] = _Page(events, chunks[-1].id if chunks else cursor.after, first_batch)
    for each, cursor in cursors.items():
        each.receive_page(pages.get(cursor))


def _event(name: str, data: object, event_id: int | None = None) -> bytes:
    """Encode one server-sent event."""
    # The JSON is ASCII on one line, so no value can begin an event of its own.
    id_line = f"id: {event_id}\n" if event_id else ""
    return f"event: {name}\n{id_line}data: {dumps(data)}\n\n".encode()
