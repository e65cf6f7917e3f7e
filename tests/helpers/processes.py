"""Real processes and second connections, for tests that are marked `django_db(transaction=True)`."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from django.db import connections, transaction

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 45
# Emulating a GPU would add a quarter to the time of a browser test.
CHROMIUM_OPTIONS = ["--disable-background-networking", "--disable-gpu", "--disable-software-rasterizer"]


def eventually(condition, patience=PATIENCE):
    """Wait until `condition()` is true, and return its value."""
    give_up = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.02)
    return value


def in_thread(fn, *args, **kwargs) -> Future:
    """Call `fn` on a connection of its own."""

    def call():
        try:
            return fn(*args, **kwargs)
        finally:
            connections.close_all()

    executor = ThreadPoolExecutor(1)
    future = executor.submit(call)
    executor.shutdown(wait=False)
    return future


@contextmanager
def open_transaction(fn):
    """Call `fn` in another connection's transaction, which stays open until the block ends. Yields its result."""
    called, commit = Future(), threading.Event()

    def hold():
        with transaction.atomic():
            try:
                called.set_result(fn())
            except BaseException as error:
                called.set_exception(error)
                raise
            commit.wait(PATIENCE)

    holder = in_thread(hold)
    try:
        yield called.result(PATIENCE)
    finally:
        commit.set()
        holder.result(PATIENCE)


class Process:
    """`manage.py <arguments>` on the test database. It knows the workflows of the installed apps only.

    `durable`, `database` and `settings` change DURABLE, DATABASES["default"] and other settings. `cwd` is the
    checkout whose code it runs, and `program` what Python is given in place of manage.py.
    """

    def __init__(
        self, *arguments, durable=None, database=None, settings=None, env=None, cwd=ROOT, program=("manage.py",)
    ):
        databases = {each.alias: {"NAME": each.settings_dict["NAME"]} for each in connections.all()}
        databases["default"].update(database or {})
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.popen = subprocess.Popen(
            [sys.executable, *program, *arguments],
            cwd=cwd,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            env={
                **os.environ,
                "DJANGO_SETTINGS_MODULE": "tests.settings",
                "PYTHONUNBUFFERED": "1",
                "TEST_DATABASES": json.dumps(databases),
                "TEST_DURABLE": json.dumps(durable or {}),
                "TEST_SETTINGS": json.dumps(settings or {}),
                **(env or {}),
            },
        )
        self.pid = self.popen.pid

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def says(self, text):
        eventually(lambda: text in self.output or self.popen.poll() is not None)
        assert text in self.output
        return self

    def send(self, number):
        self.popen.send_signal(number)

    def wait(self):
        return self.popen.wait(PATIENCE)

    def kill(self):
        """SIGKILL, to the process and those that it started."""
        if self.popen.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()

    def close(self):
        self.kill()
        print(f"--- {' '.join(self.popen.args[2:])} ({self.pid}) ---\n{self.output[-5000:]}")
        self._log.close()


class Gate:
    """Holds a step in another process until the test opens it. See `pass_gate` in tests.app.flows.worker."""

    def __init__(self, path):
        self.path = str(path)

    @property
    def arrivals(self):
        """The process id of each call that has reached the gate."""
        file = Path(f"{self.path}.arrivals")
        return [int(pid) for pid in file.read_text().split()] if file.exists() else []

    def reached(self, times=1):
        eventually(lambda: len(self.arrivals) >= times)

    def open(self, only_for=None):
        Path(f"{self.path}.{only_for.pid}" if only_for else self.path).touch()
