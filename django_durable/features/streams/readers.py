"""What a reader of a live address has been told, and the server-sent events that bring it up to date."""

from collections.abc import Sequence
from typing import NamedTuple

from django_durable.features.streams import store
from django_durable.features.streams.store import LiveState, StreamCursor
from django_durable.payloads import dumps
from django_durable.runs.live_address import LiveAddress
from django_durable.runs.run_model import ENDED


class Reader:
    def __init__(self, address: LiveAddress, after: int) -> None:
        self.address = address
        # None until the first look.
        self.state: LiveState | None = None
        self.is_refused = self.has_ended = False
        # The latest look found chunks, and there may be more.
        self.is_behind = False
        # It was told of the end before, and has come back all the same, as a browser does.
        self.is_repeating = store.end_after(after) == after
        self._after, self._first = after, store.first_batch_after(after)
        self._told: LiveState | None = None
        self._events: list[bytes] = []

    @property
    def is_done(self) -> bool:
        return self.is_refused or self.has_ended

    @property
    def has_news(self) -> bool:
        return self.is_done or bool(self._events)

    def collect(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    @property
    def cursor(self) -> StreamCursor:
        assert self.state
        return StreamCursor(self.address.run_id, self.state.began, self._first, self._after)

    def see_state(self, state: LiveState | None) -> None:
        self.state = state
        if state is None or state.identity != self.address.identity:
            self.is_refused, self.is_behind = True, False
        elif state.status not in ENDED:
            self.is_repeating = False
            self._tell_state(state)

    def see_page(self, page: "_Page | None") -> None:
        """The state was read first. So if the run had ended, and there is no page, there never will be."""
        self.is_behind = page is not None
        if page:
            self._events.append(page.events)
            self._after, self._first, self.is_repeating = page.after, page.first, False
        elif self.state and self.state.status in ENDED:
            self._tell_state(self.state)
            self._events.append(_event("end", {"status": self.state.status}, store.end_after(self._after)))
            self.has_ended = True

    def _tell_state(self, state: LiveState) -> None:
        if state != self._told:
            self._told = state
            self._events.append(_event("status", {"status": state.status, "progress": state.progress}))


class _Page(NamedTuple):
    events: bytes
    after: int
    first: int


def look(readers: Sequence[Reader], *, at_states: bool = True) -> None:
    """Two queries at most, for any number of readers. Those who are at one place share their events."""
    asking = [each for each in readers if at_states or each.state is None or each.state.status in ENDED]
    states = store.states({each.address.run_id for each in asking})
    for each in asking:
        each.see_state(states.get(each.address.run_id))
    cursors = {each: each.cursor for each in readers if not each.is_refused}
    pages = {}
    for cursor, (chunks, first) in store.pages(list(set(cursors.values()))).items():
        events = b"".join(_event("chunk", chunk._asdict(), chunk.id) for chunk in chunks)
        pages[cursor] = _Page(events, chunks[-1].id if chunks else cursor.after, first)
    for each, cursor in cursors.items():
        each.see_page(pages.get(cursor))


def _event(name: str, data: object, event_id: int | None = None) -> bytes:
    # The JSON is ASCII on one line, so no value can begin an event of its own.
    numbered = f"id: {event_id}\n" if event_id else ""
    return f"event: {name}\n{numbered}data: {dumps(data)}\n\n".encode()
