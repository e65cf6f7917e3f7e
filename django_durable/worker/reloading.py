"""`durable_worker --reload`. Django's own reloader would end the process in mid-step, and keep its leases."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from django.apps import apps
from django.utils import autoreload

from django_durable.log import logger

_TRIAL = "DJANGO_DURABLE_RELOAD_TRIAL"
_PAUSE = 0.5


def is_trial() -> bool:
    """Whether this process is only to show that it can start."""
    return _TRIAL in os.environ


class Reloader:
    def __init__(self) -> None:
        self._arguments = autoreload.get_child_arguments()
        self._files = autoreload.StatReloader()
        for app in apps.get_app_configs():
            # A file that is new, or could not be imported, is not among the modules.
            if not {"site-packages", "dist-packages"} & set(Path(app.path).parts):
                self._files.watch_dir(Path(app.path), "**/*.py")
        self._looked_at = time.time()
        self._times = dict(self._files.snapshot_files())
        self._is_wanted = False
        # Set by a signal handler, so it is no Event.
        self._is_called_off = False

    def call_off(self) -> None:
        self._is_called_off = True

    @contextmanager
    def watching(self, stop: Callable[[], None]) -> Iterator[None]:
        """`stop` is called when a file changes. If one did, the block's end replaces this process."""
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_PAUSE):
                if changed := self._changed():
                    logger.info("%s changed, so the worker is reloading.", changed)
                    self._is_wanted = True
                    return stop()

        threading.Thread(target=watch, name="durable-reloader", daemon=True).start()
        try:
            yield
        finally:
            done.set()
        if self._is_wanted:
            self._start_again()

    def _changed(self) -> Path | None:
        before, since, self._looked_at = self._times, self._looked_at, time.time()
        self._times = dict(self._files.snapshot_files())
        for path, changed_at in self._times.items():
            # One that was not there before may only have been imported since.
            if changed_at != before[path] if path in before else changed_at > since - _PAUSE:
                return path
        return next(iter(before.keys() - self._times.keys()), None)

    def _start_again(self) -> None:
        # Tried first, since a process that a typo keeps from starting could not wait for it to be put right.
        while not self._is_called_off and subprocess.call(self._arguments, env={**os.environ, _TRIAL: "1"}):
            if not self._is_called_off:
                logger.error("The worker cannot start with this code. It will try again when a file changes.")
            while not (self._is_called_off or self._changed()):
                time.sleep(_PAUSE)
        sys.stdout.flush()
        sys.stderr.flush()
        # From here on SIGTERM must end the process, or the new program would never hear of it.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if not self._is_called_off:
            os.execv(self._arguments[0], self._arguments)
