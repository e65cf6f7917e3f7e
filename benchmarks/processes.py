"""A process under test: its marks, memory, threads and CPU time. Linux only."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from benchmarks import probe
from benchmarks.checks import PATIENCE, TrialFailed, wait_until
from benchmarks.probe import Kind, Mark

ROOT = Path(__file__).resolve().parent.parent
MEGABYTE = 2**20


def cpu_seconds(pid: int) -> float:
    # The clock of clock_getcpuclockid(3). /proc counts in 10 ms ticks, too coarse for an idle worker.
    return time.clock_gettime((~pid << 3) | 2)


class Process:
    """`with Process("module", "argument"):` runs `python -m module argument` for the length of the block."""

    def __init__(self, *arguments: str, python: str = sys.executable) -> None:
        self._command = [python, "-m", *arguments]

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(prefix="durable-benchmark-")
        self.probe = probe.Probe(Path(self._folder.name, "probe"))
        self._log = Path(self._folder.name, "log")
        environment = {**os.environ, probe.VARIABLE: str(self.probe.path)}
        with self._log.open("w") as log:
            self.child = subprocess.Popen(self._command, cwd=ROOT, env=environment, stdout=log, stderr=log)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.child.terminate()
        try:
            self.child.wait(5)
        except subprocess.TimeoutExpired:
            self.child.kill()
            self.child.wait()
        if error and (output := self.output()):
            error.add_note(f"The process printed:\n{output[-3000:]}")
        self._folder.cleanup()

    def output(self) -> str:
        return self._log.read_text()

    def wait_until(self, condition: Callable[[], bool], what: str, *, every: float, patience: float = PATIENCE) -> None:
        def alive_and_met() -> bool:
            if self.child.poll() is not None:
                raise TrialFailed(f"the worker exited with status {self.child.returncode} before {what}")
            return condition()

        wait_until(alive_and_met, what, every=every, patience=patience)

    def wait_for_marks(self, kind: Kind, count: int, *, every: float = 0.005) -> list[Mark]:
        self.wait_until(
            lambda: len(self.probe.marks(kind)) >= count,
            f"{count} {kind.name} marks",
            every=every,
            patience=PATIENCE + count / 200,
        )
        return self.probe.marks(kind)

    def memory(self) -> float:
        return self._megabytes("VmRSS")

    def peak_memory(self) -> float:
        return self._megabytes("VmHWM")

    def threads(self) -> int:
        return self._status("Threads")

    def cpu_percent(self, seconds: float) -> float:
        began, used = time.monotonic(), cpu_seconds(self.child.pid)
        time.sleep(seconds)
        return 100 * (cpu_seconds(self.child.pid) - used) / (time.monotonic() - began)

    def _megabytes(self, field: str) -> float:
        # The probe's pages are resident in the worker, and would read as a leak over many runs.
        return (self._status(field) * 1024 - self.probe.bytes_written()) / MEGABYTE

    def _status(self, field: str) -> int:
        found = re.search(rf"^{field}:\s+(\d+)", Path(f"/proc/{self.child.pid}/status").read_text(), re.M)
        if not found:
            raise ProcessLookupError(f"process {self.child.pid} has exited")
        return int(found[1])
