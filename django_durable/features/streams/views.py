"""`run.live_url`: a run's status, progress and chunks, as server-sent events."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterable

from asgiref.sync import SyncToAsync, async_to_sync, sync_to_async
from django.core.handlers.asgi import ASGIRequest
from django.db import Error, connections
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.views.decorators.cache import never_cache
from django.views.decorators.csrf import csrf_exempt

from django_durable import bounds, db
from django_durable.db import faults
from django_durable.features.streams import poller
from django_durable.features.streams.readers import Reader, poll
from django_durable.presentation.http.routing import refusal, wrong_method
from django_durable.runs.live_address import LiveAddress

# A comment is sent this often, so that no proxy takes a quiet run for a dead connection.
_KEEP_ALIVE = 15
# How many milliseconds a browser waits before it reconnects: for a run that is working, and for one that waits.
_RECONNECT_BUSY_MS = 250
_RECONNECT_IDLE_MS = 1000
# Under WSGI, the most pages of a stream that one response holds.
_MAX_PAGES = 4


@csrf_exempt
@never_cache
def watch(request: HttpRequest, token: str) -> HttpResponseBase:
    """Serve a run's events. Under ASGI the response stays open; under WSGI it ends, and the browser reconnects.

    This is no coroutine. Under gevent, the event loop that WSGI would run it in would be seen by other requests.
    """
    if request.method not in ("GET", "HEAD"):
        return wrong_method("GET")
    address = LiveAddress.read(token)
    if address is None:
        return _refused()
    after = request.headers.get("Last-Event-ID") or request.GET.get("after") or "0"
    if not re.fullmatch("[0-9]{1,18}", after):
        return refusal(400, "invalid_argument", "Last-Event-ID or ?after= is not the id of an event. Leave it out.")
    reader = Reader(address, int(after))
    # The poller has its own connection, so it could not see the rows in a test's transaction.
    if isinstance(request, ASGIRequest) and not db.in_transaction():
        async_to_sync(_first_poll)(reader)
        events: AsyncIterator[bytes] | Iterable[bytes] = _follow(reader)
    else:
        batch = _catch_up(reader)
        events = _as_async_iterator(batch) if isinstance(request, ASGIRequest) else [batch]
    if reader.is_refused:
        return _refused()
    if reader.state is None:
        return refusal(503, "unavailable", "The database is unavailable, or there are too many readers. Try again.")
    if request.method == "HEAD" or (reader.has_ended and reader.is_repeating):
        # This status tells a browser not to reconnect.
        return HttpResponse(status=204)
    # Neither GZipMiddleware nor nginx may hold events back.
    headers = {"Content-Encoding": "identity", "X-Accel-Buffering": "no"}
    return StreamingHttpResponse(events, content_type="text/event-stream", headers=headers)


# The address is the credential, and the view only reads.
vars(watch).update(login_required=False, _non_atomic_requests=set(connections))


def _refused() -> HttpResponse:
    """Return a 404 that is the same for every cause, so that it does not reveal whether the run exists."""
    return refusal(404, "not_found", "This address is not valid, or no longer. Load the page again.")


def _catch_up(reader: Reader) -> bytes:
    """Return the events that are available now. The response then ends and frees its thread."""
    try:
        for _ in range(_MAX_PAGES):
            poll([reader])
            if not reader.is_behind:
                break
    except Error as error:
        if faults.lacks_tables(error):
            raise
        faults.recover(error)
    is_busy = reader.is_behind or (reader.state and reader.state.status in ("pending", "running"))
    return b"retry: %d\n\n%b" % (_RECONNECT_BUSY_MS if is_busy else _RECONNECT_IDLE_MS, reader.collect())


async def _as_async_iterator(events: bytes) -> AsyncIterator[bytes]:
    """Wrap the events in the asynchronous iterator that a streaming response needs under ASGI."""
    yield events


async def _first_poll(reader: Reader) -> None:
    """Wait for the reader's first poll. If there are too many readers, skip it and leave `reader.state` None."""
    shared = poller.shared()
    if shared.open < bounds.LIVE_READERS:
        try:
            await shared.ask(reader)
        finally:
            shared.forget(reader)


async def _follow(reader: Reader) -> AsyncIterator[bytes]:
    """Yield the reader's events and keep-alive comments, until the reader is done or its address expires."""
    shared = poller.shared()
    shared.open += 1
    try:
        await _release_thread()
        yield b"retry: %d\n\n%b" % (_RECONNECT_BUSY_MS, reader.collect())
        while not reader.is_done:
            answer = shared.ask(reader)
            while True:
                await asyncio.wait([answer], timeout=min(_KEEP_ALIVE, reader.address.seconds_left))
                if reader.address.seconds_left <= 0:
                    return
                if answer.done():
                    break
                yield b":\n\n"
            yield reader.collect()
    finally:
        shared.open -= 1
        shared.forget(reader)


async def _release_thread() -> None:
    """Shut down the request's thread, and close its database connections.

    Django otherwise keeps a thread for each request until its response ends, with any connection that middleware
    opened.
    """
    context = SyncToAsync.thread_sensitive_context.get(None)
    # A context that has its own executor was not made by Django, so leave it alone.
    if context is not None and getattr(context, "_executor", None) is None:
        await sync_to_async(connections.close_all)()
        # asgiref starts another executor when it next has something to run.
        executor = SyncToAsync.context_to_thread_executor.pop(context, None)
        if executor:
            executor.shutdown(wait=False)
