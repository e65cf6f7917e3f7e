"""`manage.py durable_worker`, which runs workflows until it is stopped."""

import logging
import os
import time
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.management.base import BaseCommand, CommandError
from django.db import Error, connections

from django_durable import bounds, checks, conf, db, log
from django_durable.definition import registry
from django_durable.errors import DurableError, first_line
from django_durable.features.tenants import checks as tenant_checks
from django_durable.log import logger
from django_durable.runs import claim_sql
from django_durable.worker import process, reloading, supervisor
from django_durable.worker.main import WorkerProcess
from django_durable.worker.max_time import MaxTime
from django_durable.worker.printing import Printer


class Command(BaseCommand):
    """Runs one worker, or with `--processes` a supervisor that runs this command once for each worker."""

    help = "Run workflows. Any number of workers may run at once."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--concurrency", type=int, default=8, metavar="N", help="Sync steps at a time (8).")
        parser.add_argument(
            "--async-concurrency",
            type=int,
            metavar="N",
            help="Async steps at a time (64 times --concurrency, or 1 if that is 1).",
        )
        parser.add_argument(
            "--queue",
            action="extend",
            nargs="+",
            metavar="Q",
            help="Serve only these queues (all by default).",
        )
        parser.add_argument("--processes", type=int, default=1, metavar="N", help="Workers to run, for N cores (1).")
        parser.add_argument("--poll-interval", metavar="D", help='Such as "500ms" (DURABLE["POLL_INTERVAL"]).')
        parser.add_argument("--once", action="store_true", help="Exit when nothing is due.")
        parser.add_argument("--max-time", metavar="D", help='Stop gracefully within this time, such as "50s".')
        parser.add_argument("--health-file", metavar="PATH", help="Touch this file while it can claim and commit.")
        parser.add_argument("--reload", action="store_true", help="Restart when code changes. For development.")

    def run_from_argv(self, argv: list[str]) -> None:
        super().run_from_argv(argv)
        process.exit_past_abandoned_threads()

    def handle(self, *args: Any, **options: Any) -> None:
        queues = [options["queue"]] if isinstance(options["queue"], str) else options["queue"] or []
        worker = self._build_worker(queues, options)
        reloader = self._build_reloader(options)
        # The reloader's trial process only has to show that the changed code can start.
        if reloader and reloading.is_trial():
            return
        self._check_processes(options["processes"])
        if options["processes"] > 1 and not supervisor.is_supervised():
            self._supervise(options)
        else:
            self._run_worker(worker, reloader, queues, options)

    def _check_processes(self, processes: int) -> None:
        if processes < 1:
            raise CommandError(f"--processes {processes} would run nothing. Give 1 or more.")
        if processes > bounds.PROCESSES:
            raise CommandError(f"--processes {processes} is over the limit of {bounds.PROCESSES}. Give one per core.")
        if processes > 1:
            self._require_command_line("--processes")

    def _require_command_line(self, option: str) -> None:
        """Raise CommandError under call_command(), since the option has to run the command line again."""
        if not self._called_from_command_line:  # type: ignore[attr-defined]
            raise CommandError(f"{option} starts the command line again, so it cannot be used with call_command().")

    def _supervise(self, options: dict[str, Any]) -> None:
        """Run the workers as child processes until they end, and raise CommandError if one failed."""
        connections.close_all()
        workers = supervisor.Supervisor(options["processes"], once=options["once"] or options["max_time"] is not None)
        with self._logging(options["verbosity"]), process.stopped_by_signals(workers.stop):
            if not workers.run():
                raise CommandError("A worker failed. Its error is above.")

    def _run_worker(
        self, worker: WorkerProcess, reloader: reloading.Reloader | None, queues: list[str], options: dict[str, Any]
    ) -> None:
        """Register the worker, and run it in this process until it stops."""

        def stop() -> None:
            if reloader:
                reloader.call_off()
            worker.stop()

        with (
            self._logging(options["verbosity"]),
            process.stopped_by_signals(stop),
            reloader.watching(worker.stop) if reloader else nullcontext(),
        ):
            try:
                worker.register()
            except DurableError as error:
                raise CommandError(error) from error
            if options["processes"] > 1:
                supervisor.stop_with_supervisor(stop)
            for problem in checks.check_server():
                logger.warning("%s %s", problem.msg, problem.hint)
            tenant_checks.warn_of_runs_to_adopt()
            _log_start(queues, options["concurrency"])
            if self._called_from_command_line:  # type: ignore[attr-defined]
                process.tune_memory()
            worker.run()
            logger.info("Worker %d stopped.", os.getpid())

    def _build_worker(self, queues: list[str], options: dict[str, Any]) -> WorkerProcess:
        """Check the options and that the database can be queried, and return a worker that has not started."""
        concurrency = options["concurrency"]
        given = options["poll_interval"]
        if concurrency < 1:
            raise CommandError(f"--concurrency {concurrency} would run nothing. Give 1 or more.")
        async_concurrency = options["async_concurrency"]
        if async_concurrency is not None and async_concurrency < 1:
            raise CommandError(f"--async-concurrency {async_concurrency} would run no async step. Give 1 or more.")
        if process.has_green_threads():
            raise CommandError(
                "gevent or eventlet has patched this process, and the worker needs real threads. Move the call of "
                "patch_all() or monkey_patch() to wsgi.py, which the worker does not load."
            )
        try:
            interval = conf.get().poll_interval if given is None else conf.positive_duration(given)
            time_limit = self._build_time_limit(options["max_time"])
            db.needs_tables(claim_sql.next_due)()
        except DurableError as error:
            raise CommandError(error) from error
        except Error as error:
            raise CommandError(f"The database cannot be used: {first_line(str(error))}. Check DATABASES.") from error
        return WorkerProcess(
            concurrency=concurrency,
            async_concurrency=async_concurrency,
            queues=queues,
            poll_interval=interval.total_seconds(),
            once=options["once"],
            health_file=None if options["health_file"] is None else _health_file_path(options["health_file"]),
            time_limit=time_limit,
        )

    def _build_time_limit(self, given: str | None) -> MaxTime | None:
        """Return the limit of `--max-time`. It includes Django's start, which is known by the CPU time that it took."""
        if given is None:
            return None
        start_up = time.process_time() if self._called_from_command_line else 0  # type: ignore[attr-defined]
        return MaxTime(time.monotonic(), conf.positive_duration(given).total_seconds(), start_up)

    def _build_reloader(self, options: dict[str, Any]) -> reloading.Reloader | None:
        """Return a Reloader if `--reload` was given, and otherwise None."""
        if not options["reload"]:
            return None
        if options["once"]:
            raise CommandError("--reload keeps the worker running, and --once ends it. Give one of them.")
        if options["max_time"] is not None:
            raise CommandError("--reload keeps the worker running, and --max-time ends it. Give one of them.")
        self._require_command_line("--reload")
        return reloading.Reloader()

    @contextmanager
    def _logging(self, verbosity: int) -> Iterator[None]:
        """Set the log level for the block, and print the log unless the project's LOGGING has a handler for it."""
        level = logger.level
        handler = Printer(self.stdout)  # type: ignore[arg-type]
        if not logger.hasHandlers():
            logger.addHandler(handler)
        if level == logging.NOTSET or verbosity != 1:
            logger.setLevel({0: logging.WARNING, 1: logging.INFO}.get(verbosity, logging.DEBUG))
        try:
            with log.handled_in_background():
                yield
        finally:
            logger.removeHandler(handler)
            handler.close()
            logger.setLevel(level)


def _health_file_path(given: str) -> Path:
    """Check that the health file can be written, and return its path.

    The file is not created here, since a probe would take that to mean that the worker is healthy.
    """
    # Absolute, since a step may change the working directory.
    path = Path(os.path.abspath(os.path.expanduser(given)))
    if os.path.isdir(path):
        raise CommandError(f"--health-file {given!r} is a directory. Give a file's path, such as /tmp/worker.ok.")
    file_or_directory = path if os.path.exists(path) else path.parent
    if not (os.path.isdir(path.parent) and os.access(file_or_directory, os.W_OK)):
        raise CommandError(f"--health-file {given!r} cannot be written. Use a directory that exists and is writable.")
    return path


def _log_start(queues: list[str], concurrency: int) -> None:
    """Log the worker's start, and warn about any of its queues that no workflow or task backend uses."""
    task_queues = {name for each in getattr(settings, "TASKS", {}).values() for name in each.get("QUEUES", ())}
    workflow_queues = {each.queue for each in registry.workflows.values()}
    for queue in set(queues) - workflow_queues - task_queues:
        logger.warning("No workflow here uses the queue %r. Check its spelling.", queue)
    logger.info(
        "Worker %d started: %d workflows, concurrency %d, queues: %s",
        os.getpid(),
        len(registry.workflows),
        concurrency,
        ", ".join(queues) or "all",
    )
