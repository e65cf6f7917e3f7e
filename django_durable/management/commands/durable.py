import json
from argparse import ArgumentParser
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from django_durable import db
from django_durable.client import documents, runs, signals, upkeep
from django_durable.durations import fixed_duration
from django_durable.errors import DurableError, clipped, first_line, printable
from django_durable.models import Run
from django_durable.models.run import OVERDUE
from django_durable.names import check_name
from django_durable.payloads import parse_json


class Command(BaseCommand):
    help = "Inspect and steer workflow runs."

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)

        def action(name: str, help: str, *positionals: str) -> ArgumentParser:
            sub = actions.add_parser(name, help=help, description=help)
            sub.add_argument("--json", action="store_true", help="Print JSON.")
            for positional in positionals:
                sub.add_argument(positional)
            return sub

        sub = action("list", "List runs, newest first.")
        sub.add_argument("--status", type=str.lower, choices=Run.Status.values)
        sub.add_argument("--workflow")
        sub.add_argument("--limit", type=int, default=50)
        action("show", "Show a run and its checkpoints.", "run_id")
        sub = action("start", "Start a run.", "workflow")
        sub.add_argument("input", nargs="?", default="null", help="As JSON.")
        sub.add_argument("--run-id")
        sub = action("signal", "Send a signal.", "token")
        sub.add_argument("payload", nargs="?", default="null", help="As JSON.")
        sub.add_argument("--idempotency-key")
        sub = action("cancel", "Cancel a run.", "run_id")
        sub.add_argument("--compensate", action="store_true", help="Run its undo steps first.")
        action("retry", "Continue a failed or blocked run.", "run_id")
        sub = action("stats", "Count runs. Exits 1 if work has been due for too long.")
        sub.add_argument("--max-age", default=OVERDUE, metavar="D", help="How long is too long (1m).")
        action("check", "Replay unfinished runs against this code. Exits 1 if any would block.")
        sub = action("prune", "Delete ended runs.")
        sub.add_argument("--older-than", required=True, metavar="D", help='Such as "90 days".')
        sub.add_argument("--signals", action="store_true", help="Also unclaimed signals and idempotency keys.")
        sub.add_argument("--dry-run", action="store_true", help="Only count.")

    def handle(self, *args: Any, **options: Any) -> None:
        self._json = options["json"]
        try:
            db.needs_tables(getattr(self, f"_{options['action']}"))(**options)
        except DurableError as error:
            raise CommandError(printable(str(error))) from error

    def _print(self, document: Any, *lines: str) -> None:
        self.stdout.write(json.dumps(document, indent=2) if self._json else "\n".join(map(_inert, lines)))

    def _list(self, status: str | None, workflow: str | None, limit: int, **options: Any) -> None:
        if limit < 1:
            raise CommandError(f"--limit {limit} would show nothing. Give 1 or more.")
        found = Run.objects.without_values().order_by("-created_at", "-id")
        found = found.filter(status=status) if status else found
        found = found.filter(workflow=check_name(workflow, "workflow name")) if workflow else found
        listed = [documents.run_summary(run) for run in found[:limit]]
        table = _table(listed, "id", "workflow", "status", "created_at", "due_at")
        self._print(listed, *table or ["No runs."])

    def _show(self, run_id: str, **options: Any) -> None:
        run = runs.get_run(run_id)
        document = documents.run_document(run)
        checkpoints = [documents.checkpoint_document(each) for each in run.checkpoints.iterator()]
        events = {event.key: event.value for event in run.events.all()}
        shown = {**document, "input": _brief(run.input), "result": _brief(run.result), "error": None}
        shown["events"] = _brief(events) if events else None
        rows = [
            {**each, "result": _brief(each["result"]), "error": each["error"] and first_line(each["error"])}
            for each in checkpoints
        ]
        self._print(
            {**document, "events": events, "checkpoints": checkpoints},
            *(f"{key + ':':12}{value}" for key, value in shown.items() if value is not None),
            *(["", *run.error.splitlines()] if run.error else []),
            "",
            *_table(
                rows,
                "position",
                "kind",
                "name",
                "status",
                "attempts",
                "wake_at",
                "replaced_by",
                "result",
                "error",
            ),
        )

    def _start(self, workflow: str, input: str, run_id: str | None, **options: Any) -> None:
        run = runs.start(workflow, parse_json(input, "The input"), run_id=run_id)
        self._print(documents.run_document(run), f"Run {run.id} is {run.status}.")

    def _signal(self, token: str, payload: str, idempotency_key: str | None, **options: Any) -> None:
        sent = signals.signal(token, parse_json(payload, "The payload"), idempotency_key=idempotency_key)
        waiting = "Nothing was sent: that key was used before." if sent.duplicate else "Buffered for now."
        line = f"Delivered to run {sent.run_id}." if sent.delivered else waiting
        self._print({**sent._asdict(), "duplicate": sent.duplicate}, line)

    def _cancel(self, run_id: str, compensate: bool, **options: Any) -> None:
        done = runs.cancel(run_id, compensate=compensate)
        state = "will be cancelled after its undo steps" if compensate else "is cancelled"
        self._print({"id": run_id, "cancelled": done}, f"Run {run_id} {state if done else 'had already ended'}.")

    def _retry(self, run_id: str, **options: Any) -> None:
        done = runs.retry(run_id)
        line = f"Run {run_id} {'will continue' if done else 'has nothing to retry'}."
        self._print({"id": run_id, "retried": done}, line)

    def _stats(self, max_age: str, **options: Any) -> None:
        limit = fixed_duration(max_age).total_seconds()
        stats = upkeep.stats()
        healthy = (stats["oldest_due_seconds"] or 0) <= limit
        flat = {**stats["runs"], **{key: value for key, value in stats.items() if key != "runs"}}
        lines = [f"{key.replace('_', ' '):20}{'-' if value is None else value}" for key, value in flat.items()]
        self._print({**stats, "healthy": healthy}, *lines)
        if not healthy:
            raise CommandError(
                f"Work has been due for {stats['oldest_due_seconds']:.0f} s. "
                "Check that a worker is running, with code for every workflow and queue."
            )

    def _check(self, **options: Any) -> None:
        checked, blocked, problems = 0, 0, []
        for claim, problem in upkeep.check():
            checked += 1
            if problem is None:
                continue
            blocked += 1
            if self._json:
                problems.append({"id": claim.run_id, "workflow": claim.workflow, "problem": problem})
            else:
                self._print(None, f"{claim.run_id} ({claim.workflow}): {first_line(problem)}")
        self._print({"checked": checked, "blocked": problems}, f"{checked} checked, {blocked} would block.")
        if blocked:
            raise CommandError("Restore the code, or guard the change with ctx.patched() or a new version.")

    def _prune(self, older_than: str, signals: bool, dry_run: bool, **options: Any) -> None:
        counts = upkeep.prune(fixed_duration(older_than), signals=signals, dry_run=dry_run)
        listed = ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items())
        self._print({**counts, "dry_run": dry_run}, f"{'Would delete' if dry_run else 'Deleted'} {listed}.")


def _brief(value: Any) -> str | None:
    return None if value is None else clipped(json.dumps(value, ensure_ascii=False), 100)


def _inert(line: str) -> str:
    """Users' text must not move the terminal's cursor, or start a line of its own."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)


def _table(rows: list[dict[str, Any]], *columns: str) -> list[str]:
    used = [column for column in columns if any(row[column] for row in rows)]
    cells = [
        [column.upper() for column in used],
        *([str(row[column] or "") for column in used] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells if rows]
