"""Polls the database for all the readers of an ASGI process, on one thread and so on one connection."""

import asyncio
import contextvars
import os
import threading
import time
from collections import defaultdict
from contextlib import suppress
from functools import cache

from django.db import connections

from django_durable import db
from django_durable.errors import first_line, message_of
from django_durable.features.streams.readers import Reader, poll
from django_durable.log import logger

# Seconds between two polls for chunks.
_POLL_INTERVAL = 0.025
# Seconds between two reads of the runs' statuses.
_STATE_INTERVAL = 0.2
# Seconds to wait after a poll has failed.
_RETRY_SECONDS = 1.0
# With no reader for this long, the thread ends and closes its connection.
_IDLE_SECONDS = 1.0

Answer = asyncio.Future[None]


class Poller:
    """Polls for the readers that are waiting for news.

    A reader that is slow to send its events does not ask for more meanwhile, and so costs nothing.
    """

    def __init__(self) -> None:
        # How many responses are open.
        self.open = 0
        self._waiting: dict[Reader, Answer] = {}
        self._lock = threading.Lock()
        self._is_running = False
        self._is_failing = False

    def ask(self, reader: Reader) -> Answer:
        """Return a future that completes when the reader has news, or if its first poll fails.

        Until then the poller's thread owns the reader. The thread is started if it is not running.
        """
        answer = asyncio.get_running_loop().create_future()
        with self._lock:
            self._waiting[reader] = answer
            if not self._is_running:
                serve = contextvars.Context().run
                threading.Thread(target=serve, args=[self._serve], name="durable-poller", daemon=True).start()
                self._is_running = True
        return answer

    def forget(self, reader: Reader) -> None:
        """Stop polling for the reader."""
        with self._lock:
            self._waiting.pop(reader, None)

    def _serve(self) -> None:
        """Poll until no reader has been waiting for `_IDLE_SECONDS`. This is the body of the thread."""
        asked_at = time.monotonic()
        states_due_at = 0.0
        while True:
            now = time.monotonic()
            with self._lock:
                readers = list(self._waiting)
                if readers:
                    asked_at = now
                elif now - asked_at > _IDLE_SECONDS:
                    self._is_running = False
                    break
            refresh_states = now >= states_due_at
            if refresh_states:
                states_due_at = now + _STATE_INTERVAL
            if readers:
                self._poll(readers, refresh_states)
            time.sleep(_RETRY_SECONDS if self._is_failing else _POLL_INTERVAL)
        connections.close_all()

    def _poll(self, readers: list[Reader], refresh_states: bool) -> None:
        """Poll once, and wake the readers that have news or whose first poll has failed."""
        try:
            poll(readers, refresh_states=refresh_states)
            self._is_failing = False
        except Exception as error:
            if not self._is_failing:
                logger.error("Live pages cannot be updated, and will be tried again: %s", first_line(message_of(error)))
            self._is_failing = True
            connections.close_all()
        db.connection().queries_log.clear()
        by_loop = defaultdict(list)
        with self._lock:
            for each in readers:
                if each.has_news or each.state is None:
                    answer = self._waiting.pop(each, None)
                    if answer:
                        by_loop[answer.get_loop()].append(answer)
        for loop, answers in by_loop.items():
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(_complete, answers)


def _complete(answers: list[Answer]) -> None:
    """Complete the futures. This runs on their event loop."""
    for each in answers:
        if not each.done():
            each.set_result(None)


@cache
def _poller_of(pid: int) -> Poller:
    """Return the poller for a process id. A forked child needs its own, since it has none of its parent's threads."""
    return Poller()


def shared() -> Poller:
    """Return this process's poller."""
    return _poller_of(os.getpid())
