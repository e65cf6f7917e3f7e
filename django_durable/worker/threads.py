"""Threads for users' code and for queries. A thread is used again only if its job has left nothing in it."""

import threading
from collections import deque
from collections.abc import Callable

from asgiref.sync import SyncToAsync
from django.db import connections

from django_durable.engine import stacks
from django_durable.waiting import Wakeup
from django_durable.worker.thread_local_check import ThreadLocalCheck

# A thread that has had no job for this many seconds ends.
_IDLE_SECONDS = 2.0


class Threads:
    """Runs each job as soon as possible, however many others are running.

    Only one thread is woken at a time, and it wakes the next if it finds more than one job. So a single thread takes
    quick jobs one after another, and more threads join when jobs block.
    """

    def __init__(self) -> None:
        self._jobs: deque[Callable[[], object]] = deque()
        self._idle: list[Wakeup] = []
        self._is_waking = False
        self._is_closed = False
        self._lock = threading.Lock()

    def run(self, job: Callable[[], object]) -> None:
        """Call `job` in another thread. It must not raise."""
        self._jobs.append(job)
        if not self._is_waking:
            self._wake_one()

    def close(self) -> None:
        """Have each thread end once it has no job."""
        with self._lock:
            self._is_closed = True
            while self._idle:
                self._idle.pop().set()

    def _wake_one(self) -> None:
        with self._lock:
            if self._is_waking or not self._jobs:
                return
            self._is_waking = True
            if self._idle:
                self._idle.pop().set()
                return
        try:
            threading.Thread(target=self._serve, name="durable-step", daemon=True).start()
        except RuntimeError:
            # The system has no more threads to give. The job waits for one of ours.
            self._is_waking = False

    def _serve(self) -> None:
        """Run jobs until there has been none for a while, or one leaves something in this thread."""
        check = new_check()
        self._is_waking = False
        with stacks.reused():
            while job := self._next_job():
                job()
                # Otherwise the thread would keep the last run's history alive for as long as it is idle.
                del job
                if check.is_found():
                    self._wake_one()
                    return

    def _next_job(self) -> Callable[[], object] | None:
        while True:
            try:
                job = self._jobs.popleft()
            except IndexError:
                if not self._wait_for_jobs():
                    return None
            else:
                if self._jobs and not self._is_waking:
                    self._wake_one()
                return job

    def _wait_for_jobs(self) -> bool:
        """Return True once there may be a job, or False if the thread is to end."""
        wakeup = Wakeup()
        with self._lock:
            if self._jobs or self._is_closed:
                return bool(self._jobs)
            self._idle.append(wakeup)
        if not wakeup.wait(_IDLE_SECONDS):
            with self._lock:
                if not wakeup.is_set:
                    self._idle.remove(wakeup)
                    return False
        self._is_waking = False
        return True


def new_check() -> ThreadLocalCheck:
    """Return a check of the calling thread, which ignores the two thread-locals that the worker resets itself."""
    connections.all(initialized_only=True)
    vars(SyncToAsync.threadlocal)
    return ThreadLocalCheck()
