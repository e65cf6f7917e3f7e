"""A worker in a thread of the test's own process."""

from contextlib import contextmanager

from django_durable.worker.main import WorkerProcess
from tests.helpers.processes import PATIENCE, in_thread


@contextmanager
def running(concurrency):
    worker = WorkerProcess(concurrency=concurrency, poll_interval=0.05)
    ended = in_thread(worker.run)
    try:
        yield worker
    finally:
        worker.stop()
        ended.result(PATIENCE)
