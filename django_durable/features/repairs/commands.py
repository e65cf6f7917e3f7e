"""`manage.py durable retry`, `rewind` and `cancel`."""

import sys
from argparse import ArgumentParser, BooleanOptionalAction
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from django.core.management.base import CommandError, OutputWrapper

from django_durable.errors import clipped
from django_durable.features.repairs import bulk, filter_options, plans, retries
from django_durable.features.repairs.models import SetAside
from django_durable.features.repairs.types import RepairPlan, Retry, Rewind
from django_durable.presentation.documents import checkpoint_document, timestamp
from django_durable.presentation.terminal import (
    ProgressBar,
    Report,
    add_actor_options,
    add_noinput,
    confirm,
    count_runs,
    escape,
)
from django_durable.runs.api import cancel, get_run
from django_durable.runs.run_model import Run, RunQuerySet
from django_durable.runs.undo import Undo

_REASONS_SHOWN = 10


def add_actions(action: Callable[..., ArgumentParser]) -> None:
    """Add the `retry`, `rewind` and `cancel` subcommands. `action` creates a subcommand's parser."""
    sub = _add_selection_arguments(action("retry", "Continue failed or blocked runs."))
    how = sub.add_mutually_exclusive_group()
    how.add_argument("--force", action="store_true", help="Set aside the steps that followed the failure. Asks first.")
    how.add_argument("--as-is", action="store_true", help="Replay a history that holds its failure, for changed code.")
    add_noinput(sub)
    sub = _add_selection_arguments(action("rewind", "Make runs go again from a checkpoint."))
    sub.add_argument("--to", required=True, metavar="X", help="A position, or a name for its latest use.")
    sub.add_argument("--no-redeliver", action="store_true", help="Do not offer consumed signals again.")
    sub.add_argument("--label", default="", help="A selection's rewind is made once for each run and label.")
    sub = _add_selection_arguments(action("cancel", "Cancel runs."))
    sub.add_argument(
        "--compensate", action=BooleanOptionalAction, help="Run their undo steps first (yes, if they have any)."
    )


def _add_selection_arguments(sub: ArgumentParser) -> ArgumentParser:
    """Add the arguments that name one run or select many, and --dry-run. Return the parser."""
    sub.add_argument("run_id", nargs="?", help="One run. Or select many, with the options below.")
    filter_options.add_to(sub)
    add_actor_options(sub)
    sub.add_argument("--dry-run", action="store_true", help="Only say what would be done.")
    return sub


@dataclass
class RepairCommands:
    """Carries out one of the subcommands. The management command calls the method of the same name."""

    # For questions and the progress bar, so that standard output has only the result.
    stderr: OutputWrapper
    options: dict[str, Any]

    def retry(self) -> Report:
        """Retry the named run, or the selected runs. Ask before --force sets steps aside."""
        runs = self._selection()
        force = self.options["force"]
        if runs is None:
            return self._retry_one(get_run(self.options["run_id"]))
        runs = runs if self.options["status"] else runs.filter(status__in=["failed", "blocked"])
        if force and self.options["asks"] and not self._is_dry_run:
            outcomes = [
                each for progress in bulk.retry_all(runs, force=True, dry_run=True) for each in progress.outcomes
            ]
            steps = _steps_of(outcomes)
            if steps and not self._agrees_to_force(steps):
                raise CommandError("Nothing was changed. To go on without being asked, add --noinput.")
        children = runs.filter(status="failed", parent__isnull=False).count()
        progress = bulk.retry_all(runs, force=force, as_is=self.options["as_is"], dry_run=self._is_dry_run)
        document, lines = self._run_bulk("retried", progress)
        if children:
            lines.append(
                f"Children among them: {children:,}. A parent that has heard of the failure may have acted on it, "
                "and goes on only if it is retried too."
            )
        return {**document, "children": children}, lines

    def _retry_one(self, run: Run) -> Report:
        """Retry one run. If the retry needs force and a question can be asked, ask whether to force it."""
        repair = Retry(force=self.options["force"], as_is=self.options["as_is"])
        # Without --force, ask only at a terminal: an unexpected question would consume a line of a script's input.
        may_ask = self.options["asks"] and not self._is_dry_run and (repair.force or sys.stdin.isatty())
        if may_ask:
            plan = plans.plan(run, repair)
            if plan.needs_force:
                repair = Retry(force=self._agrees_to_force(plan.steps))
        plan = self._plan_or_apply(run, repair)
        refusal = plan.refusal
        if refusal and plan.needs_force:
            refusal += " Use --force, or --as-is if the code now handles it."
        steps = [] if refusal else plan.steps
        if refusal:
            lines = [f"Run {run.pk} was not retried. {refusal}"]
        else:
            notes = [self._set_aside_line(steps), plan.doubt, retries.parent_warning(run)]
            lines = [f"Run {run.pk} {'would' if self._is_dry_run else 'will'} continue.", *filter(None, notes)]
        return self._run_document(run, retried=not refusal, reason=refusal or None, set_aside=steps), lines

    def _plan_or_apply(self, run: Run, repair: Retry | Rewind) -> RepairPlan:
        """Apply the repair, or only plan it in a dry run."""
        return plans.plan(run, repair) if self._is_dry_run else plans.apply(run.pk, repair)

    def _agrees_to_force(self, steps: Sequence[str]) -> bool:
        return confirm(
            self.stderr,
            f"These steps followed the failure, and may have been a refund: {', '.join(steps) or 'none'}.",
            "Set them aside, and try the failed step again?",
        )

    def rewind(self) -> Report:
        """Rewind the named run, or the selected runs."""
        runs = self._selection()
        redeliver = not self.options["no_redeliver"]
        to = bulk.parse_target(self.options["to"])
        if runs is not None:
            batch = bulk.batch_name(to, redeliver, self.options["label"])
            progress = bulk.rewind_all(runs, to, batch=batch, redeliver=redeliver, dry_run=self._is_dry_run)
            document, lines = self._run_bulk("rewound", progress)
            if any(each["reason"] == bulk.ALREADY_REWOUND for each in document["skipped"]):
                lines.append("To rewind those once more, add a new --label.")
            return document, lines
        run = get_run(self.options["run_id"])
        plan = self._plan_or_apply(run, Rewind(to, redeliver))
        if plan.refusal:
            raise CommandError(escape(f"Run {run.pk} was not rewound. {plan.refusal}"))
        steps = plan.steps
        line = f"Run {run.pk} {'would' if self._is_dry_run else 'will'} go again from {to!r}."
        notes = filter(None, [self._set_aside_line(steps), retries.parent_warning(run)])
        return self._run_document(run, rewound=True, set_aside=steps), [line, *notes]

    def cancel(self) -> Report:
        """Cancel the named run, or the unfinished runs among the selected."""
        runs = self._selection()
        compensate = self.options["compensate"]
        if runs is not None:
            progress = bulk.cancel_all(
                runs.unfinished(), lambda run: Undo.asked_by(compensate), dry_run=self._is_dry_run
            )
            return self._run_bulk("cancelled", progress)
        run = get_run(self.options["run_id"])
        done = not run.has_ended if self._is_dry_run else cancel(run.pk, compensate=compensate)
        if not done:
            state = "had already ended"
        elif self._is_dry_run:
            state = f"would be cancelled{' after its undo steps' * bool(Undo.asked_by(compensate).select([run.pk]))}"
        else:
            state = "is cancelled" if get_run(run.pk).has_ended else "will be cancelled after its undo steps"
        return self._run_document(run, cancelled=done), [f"Run {run.pk} {state}."]

    @property
    def _is_dry_run(self) -> bool:
        return bool(self.options["dry_run"])

    def _selection(self) -> RunQuerySet | None:
        """Return the runs that the filters select, or None if one run was named by its id."""
        given = filter_options.given_in(self.options)
        has_run_id = self.options["run_id"] is not None
        if has_run_id == bool(given):
            raise CommandError(
                "Give either one run's id, or a selection by --workflow, --status, --failed-at, --error, --since or "
                "--label-is."
            )
        if not given.get("error", "-").strip():
            raise CommandError("--error is empty, and would select every run. Give a part of the error.")
        return filter_options.select(given) if given else None

    def _run_document(self, run: Run, **facts: object) -> dict[str, Any]:
        """Return the JSON report about one run."""
        return {"id": run.pk, **facts, **({"dry_run": True} if self._is_dry_run else {})}

    def _set_aside_line(self, steps: Sequence[str]) -> str:
        """Return the line that names the steps that are set aside, or "" if there are none."""
        names = clipped(", ".join(steps), 1000)
        return names and f"{'Would set' if self._is_dry_run else 'Set'} aside: {names}."

    def _run_bulk(self, verb: str, progress: Iterator[bulk.Progress]) -> Report:
        """Run a bulk repair to its end with a progress bar, and return its report."""
        outcomes: list[bulk.RunResult] = []
        try:
            with ProgressBar(self.stderr) as bar:
                for each in progress:
                    outcomes += each.outcomes
                    if self.options["verbosity"]:
                        bar.show(each.done, each.total)
        except KeyboardInterrupt:
            raise CommandError("Interrupted. Run the same command again to do the rest.", returncode=130) from None
        refused = defaultdict(list)
        for outcome in outcomes:
            refused[outcome.refusal].append(outcome.run_id)
        count = len(refused.pop("", []))
        steps = _steps_of(outcomes)
        lines = [f"{count_runs(len(outcomes))} selected, {count:,} {'would be ' * self._is_dry_run}{verb}."]
        lines += filter(None, [self._set_aside_line(steps)])
        reasons = sorted(refused.items(), key=lambda pair: -len(pair[1]))
        lines += [f"{len(ids):,} skipped, such as {ids[0]}: {reason}" for reason, ids in reasons[:_REASONS_SHOWN]]
        if len(reasons) > _REASONS_SHOWN:
            lines.append("--json has the other reasons.")
        skipped = [{"reason": reason, "ids": ids} for reason, ids in reasons]
        counts = {"selected": len(outcomes), verb: count}
        return {**counts, "set_aside": steps, "skipped": skipped, "dry_run": self._is_dry_run}, lines


def _steps_of(outcomes: Sequence[bulk.RunResult]) -> list[str]:
    """Return the names of the steps that were set aside in any of the runs, without repeats."""
    return list(dict.fromkeys(name for each in outcomes for name in each.steps))


def set_aside_document(aside: SetAside) -> dict[str, Any]:
    """Return a set-aside checkpoint as JSON, with the repair that set it aside."""
    repair = {"round": aside.round, "action": aside.action, "set_aside_at": timestamp(aside.set_aside_at)}
    return {**checkpoint_document(aside.checkpoint), **repair, "offered": aside.offer is not None}
