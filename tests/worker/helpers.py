"""A worker in a thread of the test's own process."""

from contextlib import contextmanager

from django_durable.models import Run
from django_durable.worker.main import WorkerProcess
from tests.helpers.processes import PATIENCE, eventually, in_thread


@contextmanager
def running(concurrency, **options):
    worker = WorkerProcess(concurrency=concurrency, poll_interval=0.05, **options)
    ended = in_thread(worker.run)
    try:
        yield worker
    finally:
        worker.stop()
        ended.result(PATIENCE)


def all_complete():
    eventually(lambda: not Run.objects.exclude(status="completed").exists())
