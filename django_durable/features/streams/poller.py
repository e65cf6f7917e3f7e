"""The one thread, and so the one connection, that looks at the database for all of an ASGI process's readers."""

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
from django_durable.features.streams.readers import Reader, look
from django_durable.log import logger

# Between two looks for chunks, between two at statuses, and after a fault.
_PAUSE, _STATES, _FAULT = 0.025, 0.2, 1.0
# With no reader for this long, the thread ends and closes its connection.
_IDLE = 1.0

Answer = asyncio.Future[None]


class Poller:
    """It serves only readers who are asking. One who is slow to take an answer asks for no more, and costs nothing."""

    def __init__(self) -> None:
        # How many responses are open.
        self.open = 0
        self._asking: dict[Reader, Answer] = {}
        self._lock = threading.Lock()
        self._is_running = self._is_failing = False

    def ask(self, reader: Reader) -> Answer:
        """It is answered when the reader has news, or if its first look fails. Until then the reader is ours."""
        answer = asyncio.get_running_loop().create_future()
        with self._lock:
            self._asking[reader] = answer
            if not self._is_running:
                serve = contextvars.Context().run
                threading.Thread(target=serve, args=[self._serve], name="durable-poller", daemon=True).start()
                self._is_running = True
        return answer

    def forget(self, reader: Reader) -> None:
        with self._lock:
            self._asking.pop(reader, None)

    def _serve(self) -> None:
        asked_at, states_at = time.monotonic(), 0.0
        while True:
            now = time.monotonic()
            with self._lock:
                if readers := list(self._asking):
                    asked_at = now
                elif now - asked_at > _IDLE:
                    self._is_running = False
                    break
            if at_states := now >= states_at:
                states_at = now + _STATES
            if readers:
                self._look(readers, at_states)
            time.sleep(_FAULT if self._is_failing else _PAUSE)
        connections.close_all()

    def _look(self, readers: list[Reader], at_states: bool) -> None:
        try:
            look(readers, at_states=at_states)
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
                if (each.has_news or each.state is None) and (answer := self._asking.pop(each, None)):
                    by_loop[answer.get_loop()].append(answer)
        for loop, answers in by_loop.items():
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(_answer, answers)


def _answer(answers: list[Answer]) -> None:
    for each in answers:
        if not each.done():
            each.set_result(None)


@cache
def _poller_of(pid: int) -> Poller:
    """A forked child has none of its parent's threads."""
    return Poller()


def shared() -> Poller:
    return _poller_of(os.getpid())
