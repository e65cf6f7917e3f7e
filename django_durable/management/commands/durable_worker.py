import logging
import os
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.conf import settings
from django.core.management.base import BaseCommand, CommandError
from django.db import Error

from django_durable import conf, db
from django_durable.db import claim_sql
from django_durable.definition import registry
from django_durable.errors import DurableError, first_line
from django_durable.log import logger
from django_durable.worker import process
from django_durable.worker.overseer import Worker


class Command(BaseCommand):
    help = "Run workflows. Any number of workers may run at once."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--concurrency", type=int, default=8, metavar="N", help="Passes at a time (8).")
        parser.add_argument(
            "--queue",
            action="extend",
            nargs="+",
            metavar="Q",
            help="Serve only these queues (all by default).",
        )
        parser.add_argument("--poll-interval", metavar="D", help='Such as "500ms" (DURABLE["POLL_INTERVAL"]).')
        parser.add_argument("--once", action="store_true", help="Exit when nothing is due.")

    def run_from_argv(self, argv: list[str]) -> None:
        super().run_from_argv(argv)
        process.exit_past_abandoned_threads()

    def handle(self, *args: Any, **options: Any) -> None:
        concurrency, given = options["concurrency"], options["poll_interval"]
        queues = [options["queue"]] if isinstance(options["queue"], str) else options["queue"] or []
        if concurrency < 1:
            raise CommandError(f"--concurrency {concurrency} would run nothing. Give 1 or more.")
        try:
            interval = conf.get().poll_interval if given is None else conf.positive_duration(given)
            db.needs_tables(claim_sql.outlook)()
        except DurableError as error:
            raise CommandError(error) from error
        except Error as error:
            raise CommandError(f"The database cannot be used: {first_line(str(error))}. Check DATABASES.") from error
        worker = Worker(
            concurrency=concurrency,
            queues=queues,
            poll_interval=interval.total_seconds(),
            once=options["once"],
        )
        with self._logging(options["verbosity"]), process.stopped_by_signals(worker.stop):
            of_tasks = {name for each in getattr(settings, "TASKS", {}).values() for name in each.get("QUEUES", ())}
            for queue in set(queues) - {each.queue for each in registry.workflows.values()} - of_tasks:
                logger.warning("No workflow here uses the queue %r. Check its spelling.", queue)
            logger.info(
                "Worker %d started: %d workflows, concurrency %d, queues: %s",
                os.getpid(),
                len(registry.workflows),
                concurrency,
                ", ".join(queues) or "all",
            )
            worker.run()
            logger.info("Worker %d stopped.", os.getpid())

    @contextmanager
    def _logging(self, verbosity: int) -> Iterator[None]:
        """Print the log, unless the project's LOGGING has a place for it."""
        level = logger.level
        handler = logging.StreamHandler(self.stdout)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        if not logger.hasHandlers():
            logger.addHandler(handler)
        if level == logging.NOTSET or verbosity != 1:
            logger.setLevel({0: logging.WARNING, 1: logging.INFO}.get(verbosity, logging.DEBUG))
        try:
            yield
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)
