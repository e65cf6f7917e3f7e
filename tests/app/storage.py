"""A storage that a test can take down or hold up, also in another process, by making a file in its folder."""

import threading
from pathlib import Path

from django.core.files.storage import FileSystemStorage

from django_durable import waiting
from tests.app.flows.worker import pass_gate


class UnreliableStorage(FileSystemStorage):
    def _check(self):
        assert not waiting.is_on_shared_thread()
        with Path(self.location, "threads").open("a") as log:
            log.write(f"{threading.current_thread().name}\n")
        if Path(self.location, "down").exists():
            raise ConnectionError("The storage is down.")

    def _hold(self):
        if Path(self.location, "holds").exists():
            pass_gate(Path(self.location, "holds").read_text())

    def _open(self, name, mode="rb"):
        self._check()
        return super()._open(name, mode)

    def _save(self, name, content):
        self._check()
        saved = super()._save(name, content)
        self._hold()
        return saved

    def delete(self, name):
        self._check()
        super().delete(name)
        self._hold()
