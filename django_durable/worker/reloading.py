"""`durable_worker --reload`. Django's own reloader would end the process in mid-step, and keep its leases."""

import gc
import os
import signal
import socketserver
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from django.apps import apps
from django.utils import autoreload

from django_durable.log import handled_in_background, logger

_TRIAL = "DJANGO_DURABLE_RELOAD_TRIAL"
_PAUSE = 0.5


def is_trial() -> bool:
    """Return whether this process was started only to test that the new code can start."""
    return _TRIAL in os.environ


def _close_servers() -> None:
    """Stop this process's servers, such as prometheus-client's, so that the new code finds their ports free."""
    gc.unfreeze()
    for server in [each for each in gc.get_objects() if issubclass(type(each), socketserver.BaseServer)]:
        # shutdown() never returns for a server that is not serving.
        stopping = threading.Thread(target=server.shutdown, daemon=True)
        stopping.start()
        stopping.join(2 * _PAUSE)
        server.server_close()


class Reloader:
    """Watches the project's source files, and restarts the worker's process when one changes."""

    def __init__(self) -> None:
        self._arguments = autoreload.get_child_arguments()
        self._files = autoreload.StatReloader()
        for app in apps.get_app_configs():
            # A file that is new, or could not be imported, is not among the modules.
            if not {"site-packages", "dist-packages"} & set(Path(app.path).parts):
                self._files.watch_dir(Path(app.path), "**/*.py")
        self._looked_at = time.time()
        self._mtimes = dict(self._files.snapshot_files())
        self._needs_reload = False
        # A plain flag and not an Event, since a signal handler sets it.
        self._is_called_off = False

    def call_off(self) -> None:
        """Prevent any reload, because the worker has been told to stop."""
        self._is_called_off = True

    @contextmanager
    def watching(self, stop: Callable[[], None]) -> Iterator[None]:
        """Call `stop` if a file changes during the block, and in that case replace this process when the block ends."""
        done = threading.Event()

        @handled_in_background()
        def watch() -> None:
            while not done.wait(_PAUSE):
                changed = self._changed()
                if changed:
                    logger.info("%s changed, so the worker is reloading.", changed)
                    self._needs_reload = True
                    return stop()

        threading.Thread(target=watch, name="durable-reloader", daemon=True).start()
        try:
            yield
        finally:
            done.set()
        if self._needs_reload:
            self._start_again()

    def _changed(self) -> Path | None:
        """Return a file that has changed or disappeared since the last call, or None."""
        before = self._mtimes
        since = self._looked_at
        self._looked_at = time.time()
        self._mtimes = dict(self._files.snapshot_files())
        for path, changed_at in self._mtimes.items():
            # A file that was not listed before may just have been imported since, so judge it by its modification time.
            if changed_at != before[path] if path in before else changed_at > since - _PAUSE:
                return path
        return next(iter(before.keys() - self._mtimes.keys()), None)

    def _start_again(self) -> None:
        """Replace this process with a new worker, once the code is able to start."""
        _close_servers()
        # Try the new code in a subprocess first. A process that cannot start could not wait for the error to be fixed.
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
