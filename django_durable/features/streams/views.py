"""`run.live_url`: a run's status, progress and chunks, as server-sent events."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterable

from asgiref.sync import SyncToAsync, sync_to_async
from django.core.handlers.asgi import ASGIRequest
from django.db import Error, connections
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.views.decorators.cache import never_cache
from django.views.decorators.csrf import csrf_exempt

from django_durable import bounds, db
from django_durable.db import faults
from django_durable.features.streams import poller
from django_durable.features.streams.readers import Reader, look
from django_durable.presentation.http.routing import refusal, wrong_method
from django_durable.runs.live_address import LiveAddress

# A comment is sent this often, so that no proxy takes a quiet run for a dead connection.
_KEEP_ALIVE = 15
# In milliseconds, how soon a browser comes back: for a run that is at work, and for one that waits.
_SOON, _LATER = 250, 1000
# Under WSGI, the pages of a stream in one response.
_PAGES = 4


@csrf_exempt
@never_cache
async def watch(request: HttpRequest, token: str) -> HttpResponseBase:
    if request.method not in ("GET", "HEAD"):
        return wrong_method("GET")
    if (address := LiveAddress.read(token)) is None:
        return _refused()
    after = request.headers.get("Last-Event-ID") or request.GET.get("after") or "0"
    if not re.fullmatch("[0-9]{1,18}", after):
        return refusal(400, "invalid_argument", "Last-Event-ID or ?after= is not the id of an event. Leave it out.")
    reader = Reader(address, int(after))
    # The poller could not see into a test's transaction.
    if isinstance(request, ASGIRequest) and not await sync_to_async(db.in_transaction)():
        await _look_first(reader)
        events: AsyncIterator[bytes] | Iterable[bytes] = _follow(reader)
    else:
        batch = await sync_to_async(_catch_up)(reader)
        events = _at_once(batch) if isinstance(request, ASGIRequest) else [batch]
    if reader.is_refused:
        return _refused()
    if reader.state is None:
        return refusal(503, "unavailable", "The database is unavailable, or there are too many readers. Try again.")
    if request.method == "HEAD" or (reader.has_ended and reader.is_repeating):
        # This status tells a browser not to come back.
        return HttpResponse(status=204)
    # Neither GZipMiddleware nor nginx may hold events back.
    headers = {"Content-Encoding": "identity", "X-Accel-Buffering": "no"}
    return StreamingHttpResponse(events, content_type="text/event-stream", headers=headers)


# The address is the credential, and ATOMIC_REQUESTS cannot wrap a coroutine.
vars(watch).update(login_required=False, _non_atomic_requests=set(connections))


def _refused() -> HttpResponse:
    """The same for every cause, so that it does not tell whether the run exists."""
    return refusal(404, "not_found", "This address is not valid, or no longer. Load the page again.")


def _catch_up(reader: Reader) -> bytes:
    """What there is now. The response then ends and frees its thread, and the browser comes back for more."""
    try:
        for _ in range(_PAGES):
            look([reader])
            if not reader.is_behind:
                break
    except Error as error:
        if faults.lacks_tables(error):
            raise
        faults.recover(error)
    is_busy = reader.is_behind or (reader.state and reader.state.status in ("pending", "running"))
    return b"retry: %d\n\n%b" % (_SOON if is_busy else _LATER, reader.collect())


async def _at_once(events: bytes) -> AsyncIterator[bytes]:
    yield events


async def _look_first(reader: Reader) -> None:
    shared = poller.shared()
    if shared.open < bounds.LIVE_READERS:
        try:
            await shared.ask(reader)
        finally:
            shared.forget(reader)


async def _follow(reader: Reader) -> AsyncIterator[bytes]:
    shared = poller.shared()
    shared.open += 1
    try:
        await _release_thread()
        yield b"retry: %d\n\n%b" % (_SOON, reader.collect())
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
    """Django keeps a thread for each request until its response ends, with any connection that middleware opened."""
    context = SyncToAsync.thread_sensitive_context.get(None)
    # One that brought its own executor is not Django's.
    if context is not None and getattr(context, "_executor", None) is None:
        await sync_to_async(connections.close_all)()
        # asgiref starts another when there is next something to run.
        if executor := SyncToAsync.context_to_thread_executor.pop(context, None):
            executor.shutdown(wait=False)
