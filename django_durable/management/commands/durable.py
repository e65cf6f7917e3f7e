"""`manage.py durable`, which inspects and manages runs."""

import io
import json
import sys
from argparse import SUPPRESS, ArgumentParser
from functools import partial
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from django_durable import db
from django_durable.db import columns
from django_durable.durations import fixed_duration
from django_durable.errors import DurableError, first_line, printable
from django_durable.features.approvals import api as approval_api
from django_durable.features.audit import store as audit
from django_durable.features.broadcasts import api as broadcast_api
from django_durable.features.encryption import commands as encryption_commands
from django_durable.features.exports import commands as export_commands
from django_durable.features.exports import reading as export_reading
from django_durable.features.monitoring import api as monitoring_api
from django_durable.features.monitoring import code_check
from django_durable.features.pauses import commands as pause_commands
from django_durable.features.repairs import api as repair_api
from django_durable.features.repairs import commands as repair_commands
from django_durable.features.repairs.commands import RepairCommands
from django_durable.features.repairs.models import SetAside
from django_durable.features.retention import commands as retention_commands
from django_durable.features.retention import pruning
from django_durable.features.schedules import commands as schedule_commands
from django_durable.features.tenants import commands as tenant_commands
from django_durable.management import reports
from django_durable.names import check_name
from django_durable.presentation import documents, operators
from django_durable.presentation.terminal import (
    Report,
    add_actor_options,
    add_json_argument,
    add_label_option,
    check_limit,
    escape,
    login_name,
    read_json,
)
from django_durable.runs import actors
from django_durable.runs import api as run_api
from django_durable.runs.run_model import OVERDUE, Run


class Command(BaseCommand):
    """Each subcommand is handled by the method with its name, such as `_list` for `list`."""

    help = "Inspect and steer workflow runs."

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)

        def action(name: str, help: str, *positionals: str) -> ArgumentParser:
            """Add a subcommand with `--json` and the given positional arguments, and return its parser."""
            sub = actions.add_parser(name, help=help, description=help)
            sub.add_argument("--json", action="store_true", help="Print JSON.")
            _add_shared_options(sub)
            for positional in positionals:
                sub.add_argument(positional)
            return sub

        sub = action("list", "List runs, newest first.")
        sub.add_argument("--status", type=str.lower, choices=Run.Status.values, help="Only runs with this status.")
        sub.add_argument("--workflow", metavar="NAME", help="Only runs of this workflow.")
        add_label_option(sub)
        sub.add_argument("--limit", type=int, default=50, metavar="N", help="At most this many (50).")
        action("show", "Show a run and its checkpoints.", "run_id")
        sub = action("start", "Start a run.", "workflow")
        add_json_argument(sub, "input")
        sub.add_argument("--run-id", metavar="ID", help="If this run exists, it is left as it is.")
        sub.add_argument("--restart", action="store_true", help="If that run has ended, replace it with a new one.")
        sub = action("signal", "Send a signal.", "token")
        add_json_argument(sub, "payload")
        sub.add_argument("--idempotency-key", metavar="KEY", help="A repeat with this key does nothing.")
        sub.add_argument("--ttl", metavar="D", help="Drop it unless a run waits for it within this long.")
        sub = action("broadcast", "Send a message to every run that has subscribed to a topic.", "topic")
        add_json_argument(sub, "payload")
        sub.add_argument("--idempotency-key", metavar="KEY", help="A repeat with this key does nothing.")
        repair_commands.add_actions(action)
        retention_commands.add_actions(action)
        tenant_commands.add_actions(action)
        encryption_commands.add_actions(action)
        add_actor_options(action("dismiss", "Say that a failed run needs no attention.", "run_id"))
        sub = action("stats", "Show workers, queues and failures. Exits 1 if work has been due for too long.")
        sub.add_argument("--max-age", default=OVERDUE, metavar="D", help="How long is too long (1m).")
        sub.add_argument("--exact", action="store_true", help="Estimate nothing, however many runs that reads.")
        add_actor_options(action("withdraw", "Withdraw an approval.", "approval_id"))
        sub = action("check", "Replay unfinished runs against this code. Exits 1 if any would block.")
        export_commands.add_from(sub)
        export_commands.add_actions(action)
        pause_commands.add_actions(action)
        schedule_commands.add_arguments(action("schedules", "List and steer schedules."), _add_shared_options)
        sub = action("prune", "Delete ended runs.")
        sub.add_argument("--older-than", required=True, metavar="D", help='Such as "90 days".')
        sub.add_argument("--signals", action="store_true", help="Also unclaimed signals and idempotency keys.")
        sub.add_argument("--dry-run", action="store_true", help="Only count.")

    def run_from_argv(self, argv: list[str]) -> None:
        # The output has users' text, which the terminal's encoding may lack.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        super().run_from_argv(argv)

    def execute(self, *args: Any, **options: Any) -> Any:
        # An export is replayed with no database, which the system checks would refuse.
        if options.get("file") is not None:
            options["skip_checks"] = True
        return super().execute(*args, **options)

    def handle(self, *args: Any, **options: Any) -> None:
        self._json = options["json"]
        try:
            actor = actors.acting("command", options.get("by") or login_name(), options.get("reason", ""))
            with tenant_commands.scope_for(options), actor:
                db.needs_tables(getattr(self, f"_{options['action']}".replace("-", "_")))(**options)
        except DurableError as error:
            raise CommandError(printable(str(error))) from error

    def _print(self, document: Any, *lines: str) -> None:
        """Print the document if `--json` was given, and otherwise the lines, escaped for a terminal."""
        self.stdout.write(json.dumps(document, indent=2) if self._json else "\n".join(map(escape, lines)))

    def _print_report(self, report: Report) -> None:
        """Print what a feature's subcommand has returned."""
        document, lines = report
        self._print(document, *lines)

    @columns.placeholders()
    def _list(self, status: str | None, workflow: str | None, limit: int, **options: Any) -> None:
        check_limit(limit)
        found = Run.objects.without_values().newest_first()
        found = found.filter(status=status) if status else found
        found = found.filter(workflow=check_name(workflow, "workflow name")) if workflow else found
        for key, value in options["labels"] or ():
            found = found.labelled({key: value})
        listed = list(found[: limit + 1])
        more = [f"These are the newest {limit}. Use --limit to see more."] if len(listed) > limit else []
        del listed[limit:]
        lines = reports.run_table(listed, db.now())
        nothing = "No runs match." if status or workflow or options["labels"] else "No runs."
        self._print([documents.run_summary(run) for run in listed], *lines or [nothing], *more)

    @columns.placeholders()
    def _show(self, run_id: str, **options: Any) -> None:
        run = run_api.get_run(run_id)
        checkpoints = list(run.checkpoints.all())
        events = {event.key: event.value for event in run.events.all()}
        history = [documents.checkpoint_document(each) for each in checkpoints]
        document = {**documents.run_document(run), "events": events, "checkpoints": history}
        document["audit"] = [documents.audit_document(each) for each in run.audit]
        aside = list(SetAside.objects.of(run))
        document["set_aside"] = [repair_commands.set_aside_document(each) for each in aside]
        self._print(document, *([] if self._json else reports.run_page(run, checkpoints, events, db.now(), aside)))

    def _start(self, workflow: str, input: str, run_id: str | None, restart: bool, **options: Any) -> None:
        """Start a run, and say whether it is new. A restarted run has a new generation, and counts as new."""
        value = read_json(input, "The input")
        start = partial(run_api.start, workflow, value, run_id=run_id, restart=restart)
        run, is_new = operators.start(start, run_id)
        line = f"Started run {run.id}." if is_new else f"Run {run.id} already exists, and is {run.status}."
        self._print(documents.run_document(run), line)

    def _broadcast(self, topic: str, payload: str, idempotency_key: str | None, **options: Any) -> None:
        value = read_json(payload, "The payload")
        with db.transaction():
            sent = broadcast_api.broadcast(topic, value, idempotency_key=idempotency_key)
            if sent:
                audit.record("broadcast", [None], f"Sent to the subscribers of {topic!r}.")
        line = f"Sent to the subscribers of {topic!r}." if sent else "Nothing was sent: that key was used before."
        self._print({"topic": topic, "duplicate": not sent}, line)

    def _signal(self, token: str, payload: str, idempotency_key: str | None, ttl: str | None, **options: Any) -> None:
        sent = operators.signal(token, read_json(payload, "The payload"), idempotency_key=idempotency_key, ttl=ttl)
        buffered = f"Buffered for the next run that takes a signal on {token!r}."
        undelivered = "Nothing was sent: that key was used before." if sent.duplicate else buffered
        line = f"Delivered to run {sent.run_id}." if sent.delivered else undelivered
        self._print({**sent._asdict(), "duplicate": sent.duplicate}, line)

    def _repair(self, **options: Any) -> None:
        """Handle `retry`, `rewind` and `cancel`, which the repairs feature implements."""
        self._print_report(getattr(RepairCommands(self.stderr, options), options["action"])())

    _retry = _rewind = _cancel = _repair

    def _forget(self, **options: Any) -> None:
        self._print_report(retention_commands.forget(self.stderr, options))

    def _reencrypt(self, **options: Any) -> None:
        self._print_report(encryption_commands.reencrypt(self.stderr, options))

    def _adopt(self, **options: Any) -> None:
        document, lines = tenant_commands.adopt(options)
        self._print(document, *lines)
        if document["problems"]:
            raise CommandError("Some rows were not adopted. Mend what is listed, and run this again.")

    def _forget_tenant(self, **options: Any) -> None:
        self._print_report(tenant_commands.forget_tenant(self.stderr, options))

    def _withdraw(self, approval_id: str, **options: Any) -> None:
        done = approval_api.withdraw(approval_id.strip())
        line = f"Approval {approval_id} {'can no longer be decided' if done else 'was decided first'}."
        self._print({"id": approval_id, "withdrawn": done}, line)

    def _dismiss(self, run_id: str, **options: Any) -> None:
        done = repair_api.dismiss(run_id)
        outcome = "is dismissed" if done else "has not failed, or was already dismissed"
        self._print({"id": run_id, "dismissed": done}, f"Run {run_id} {outcome}.")

    def _stats(self, max_age: str, exact: bool, **options: Any) -> None:
        """Print the stats, and fail if any work has been due for longer than `max_age`."""
        limit = fixed_duration(max_age).total_seconds()
        stats = monitoring_api.stats(exact=exact)
        healthy = (stats["oldest_due_seconds"] or 0) <= limit
        self._print({**stats, "healthy": healthy}, *reports.stats_page(stats))
        if not healthy:
            raise CommandError(
                f"Work has been due for {stats['oldest_due_seconds']:.0f} s. "
                "Check that a worker is running, with code for every workflow and queue."
            )

    def _pause(self, **options: Any) -> None:
        self._print_report(pause_commands.pause(options))

    def _resume(self, **options: Any) -> None:
        self._print_report(pause_commands.resume(options))

    def _export(self, **options: Any) -> None:
        export_commands.export(self.stdout, self.stderr, options)

    def _replay(self, **options: Any) -> None:
        export_commands.replay(self.stdout, options)

    def _check(self, file: str | None, **options: Any) -> None:
        """Replay the unfinished runs and check the schedules, or replay an export. Fail if this code breaks any."""
        exported = None if file is None else map(export_reading.snapshot_of, export_reading.records(file))
        checked = 0
        blocked = 0
        problems = []
        for run, problem in code_check.check(exported):
            checked += 1
            if problem is None:
                continue
            blocked += 1
            if self._json:
                problems.append({"id": run.run_id, "workflow": run.workflow, "problem": problem})
            else:
                self._print(None, f"{run.run_id} ({run.workflow}): {first_line(problem)}")
        broken, lines = schedule_commands.check() if file is None else ({}, [])
        summary = f"{checked} checked, {blocked} would block."
        self._print({"checked": checked, "blocked": problems, **broken}, *lines, summary)
        if blocked:
            raise CommandError(
                "Mend what is listed. For changed code: restore it, or use ctx.patched() or a new version. "
                "Moving a line into a step is such a change, for the runs that are past that line."
            )
        if broken:
            raise CommandError("Restore the code, or replace or remove those schedules.")

    def _schedules(self, perform: Any, **options: Any) -> None:
        """Handle a `schedules` subcommand, whose parser supplies its function as `perform`."""
        self._print_report(perform(**options))

    def _prune(self, older_than: str, signals: bool, dry_run: bool, **options: Any) -> None:
        counts = pruning.prune(fixed_duration(older_than), signals=signals, dry_run=dry_run)
        listed = ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items())
        self._print({**counts, "dry_run": dry_run}, f"{'Would delete' if dry_run else 'Deleted'} {listed}.")


def _add_shared_options(parser: ArgumentParser) -> None:
    """Let a subcommand accept Django's options and ours.

    People type them last, where the main parser no longer looks.
    """
    tenant_commands.add_options(parser)
    for name in ("--settings", "--pythonpath"):
        parser.add_argument(name, default=SUPPRESS, help=SUPPRESS)
    for name in ("--traceback", "--no-color", "--skip-checks"):
        parser.add_argument(name, action="store_true", default=SUPPRESS, help=SUPPRESS)
