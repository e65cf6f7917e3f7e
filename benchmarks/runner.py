"""Runs trials in turn, each in a new process and on a new database, and shows progress."""

import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.catalogue import Entrant, Workload
from benchmarks.checks import TrialFailed
from benchmarks.databases import Postgres, Sqlite
from benchmarks.results import Figures, Results
from benchmarks.systems.base import System

Trial = tuple[Workload, Entrant]


def interleave(workloads: Sequence[Workload], systems: Collection[str], repeats: int) -> Iterator[Trial]:
    for workload in workloads:
        entrants = [entrant for entrant in workload.entrants if entrant.name in systems]
        for _ in range(repeats if workload.repeated else 1):
            yield from ((workload, entrant) for entrant in entrants)
            # No system is always first, or always after the same one's last trial.
            entrants = entrants[1:] + entrants[:1]


def in_new_process(function: Callable[[], Any]) -> Any:
    """Django and DBOS can each be configured once in a process."""

    def report(pipe: Connection) -> None:
        try:
            pipe.send((function(), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))

    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=report, args=(writer,))
    process.start()
    writer.close()
    try:
        value, error = reader.recv()
    except EOFError:
        value, error = None, "The trial's process died."
    except SystemExit:
        process.terminate()
        raise
    finally:
        process.join()
    if error:
        raise TrialFailed(error)
    return value


class Runner:
    def __init__(self, postgres: Postgres, sqlite: Sqlite, results: Results) -> None:
        self.postgres = postgres
        self.sqlite = sqlite
        self.results = results
        self.prepared: set[Entrant] = set()
        self.began = time.monotonic()

    def run(self, trials: Sequence[Trial]) -> None:
        for number, (workload, entrant) in enumerate(trials, 1):
            minutes, seconds = divmod(int(time.monotonic() - self.began), 60)
            heading = f"[{number:>3}/{len(trials)} {minutes:>2}:{seconds:02}] {workload.name:<14}{entrant.name:<16}"
            print(heading, end="", file=sys.stderr, flush=True)
            try:
                figures = self._trial(workload, entrant)
            except TrialFailed as failure:
                self.results.failures.append(f"{workload.name} on {entrant.name}")
                print(f"FAILED\n{failure}", file=sys.stderr)
            else:
                self.results.add(workload.name, entrant.name, figures)
                print(*(f"{name}={round(value, 2):g}" for name, value in figures.items()), file=sys.stderr)

    def _trial(self, workload: Workload, entrant: Entrant) -> Figures:
        if entrant not in self.prepared:
            self._prepare(entrant)
        if entrant.fill:
            return self._call(workload.trial, entrant, entrant.name)
        self._server(entrant).create("trial", template=entrant.name)
        try:
            return self._call(workload.trial, entrant, "trial")
        finally:
            self._server(entrant).drop("trial")

    def _prepare(self, entrant: Entrant) -> None:
        self._server(entrant).create(entrant.name)
        try:
            in_new_process(self._system(entrant, entrant.name).install)
            if entrant.fill:
                print("(filling the tables) ", end="", file=sys.stderr, flush=True)
                self._call(entrant.fill, entrant, entrant.name)
        except TrialFailed:
            self._server(entrant).drop(entrant.name)
            raise
        self.prepared.add(entrant)

    def _call(self, function: Callable[[System], Any], entrant: Entrant, database: str) -> Any:
        def connect_and_call() -> Any:
            system = self._system(entrant, database)
            system.connect()
            return function(system)

        return in_new_process(connect_and_call)

    def _server(self, entrant: Entrant) -> Postgres | Sqlite:
        return self.sqlite if entrant.sqlite else self.postgres

    def _system(self, entrant: Entrant, database: str) -> System:
        server = self._server(entrant)
        overrides = self.results.overrides.get(entrant.name, {})
        return entrant.adapter(server, server.url(database), overrides, self.results.scale)
