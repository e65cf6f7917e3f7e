"""How child runs and maps join the kernel."""

import json
from collections.abc import Mapping
from typing import Any

from django.db.models import F, Value
from django.db.models.functions import Concat
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext_lazy

from django_durable import db, waiting
from django_durable.db import columns
from django_durable.db.dialects import Dialect
from django_durable.db.encryption import UnreadableValueError
from django_durable.engine import history, outcomes
from django_durable.engine.history import Entry
from django_durable.engine.hooks import PassHooks
from django_durable.engine.passes import Pass
from django_durable.features.children import cancelling, map_calls, maps, store
from django_durable.features.children.store import lock_with_descendants
from django_durable.features.children.tokens import CANCEL_PREFIX, CHILD_PREFIX, DISOWNED_PREFIX, MAP_PREFIX
from django_durable.presentation.formatting import TimeFormatter
from django_durable.presentation.hooks import PageHooks
from django_durable.runs import actors, orphans
from django_durable.runs.batches import batches
from django_durable.runs.checkpoint_kinds import CheckpointKind
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.hooks import RunHooks
from django_durable.runs.leases import Snapshot
from django_durable.runs.run_model import Run
from django_durable.runs.truncation import Truncation
from django_durable.runs.undo import Undo
from django_durable.signals.models import BufferedSignal
from django_durable.signals.token_prefixes import TokenPrefix

# The claim's column for the reminder that a map's child is to be cancelled. See `cancelling.py`.
_REMINDER = "cancel_reminder"


class ChildHooks(RunHooks):
    """Tells a parent that its child has ended."""

    def on_end(self, run: Snapshot, status: str) -> None:
        if not run.parent_id:
            return
        # A child that was cancelled along with its parent sends no report, also if it ends later, after its undo steps.
        if status == "cancelled" and Run.unscoped.filter(pk=run.parent_id, status="cancelled").exists():
            return
        store.tell_parent(run.run_id)

    def on_cancel_request(self, run: Run, undo: Undo) -> None:
        # If the run has not ended yet, the pass that ends it tells its parent.
        if run.parent_id:
            store.tell_parent(run.pk)

    def claim_columns(self, sql: Dialect) -> Mapping[str, str]:
        """Find the reminder that a map's child is to be cancelled. Only SQLite has those."""
        reminder = f"SELECT payload FROM durable_buffered_signals WHERE token = '{CANCEL_PREFIX}' || parent_token"
        return {_REMINDER: "NULL" if sql.postgres else f"({reminder})"}


class ParentHooks(RunHooks):
    """Cancels or detaches a run's children when the run is cancelled, continued as new or truncated."""

    run_columns = ("durable_runs.parent_id",)

    def on_cancel_request(self, run: Run, undo: Undo) -> None:
        cancelling.cancel_descendants([run.pk], undo)

    def on_continue_as_new(self, run: Snapshot) -> None:
        children = Run.unscoped.filter(parent=run.run_id)
        # A map in another branch will release no more of its children, so make the held children due now.
        children.filter(status="pending", due_at=None).update(due_at=db.now(), woken=True)
        orphans.pass_on_subjects([run.run_id])
        children.update(parent=None, parent_token=None)

    def on_truncate(self, truncation: Truncation, now: int) -> None:
        truncation.closed_tokens.update(_close_children(truncation))


class MapPassHooks(PassHooks):
    """Advances a map without a replay, and cancels the children of a map whose branch is cancelled."""

    def before_replay(self, current: Pass) -> None:
        reminder = current.run.feature_columns[_REMINDER]
        if reminder and not (current.replay_only or current.run.cancelling):
            _finish_cancelling(current, json.loads(columns.from_column(reminder)))
            current.stop(outcomes.HANDED_BACK)
        last = current.run.last
        only_waits_for_map = last is not None and (last.kind, last.status, last.seen) == ("map", "waiting", None)
        if last and only_waits_for_map and not (current.replay_only or current.run.cancelling):
            _collect_without_replay(current, last.position)

    def on_wait_cancelled(self, entry: Entry) -> None:
        if entry.kind == "map":
            maps.abandon(entry.run_id, entry.detail)


class ChildTokens(TokenPrefix):
    """Each child of `ctx.start_child()` has a token, on which it reports its end."""

    prefixes = (CHILD_PREFIX,)
    is_sent_once = True
    acts_on_take = True

    def on_take(self, token: str, payload: str) -> None:
        # Parse only the report, which comes first in the payload. The child's result may be large.
        report = json.JSONDecoder().raw_decode(payload, 1)[0]
        if report["status"] == "failed":
            store.mark_passed_on([report["run_id"]])

    def may_redeliver(self, token: str) -> bool:
        """Return False for a child that has been retried since it reported, because that child sends a new report."""
        is_running_again = Run.unscoped.filter(pk=token.removeprefix(CHILD_PREFIX)).unfinished().exists()
        return not (is_running_again or BufferedSignal.unscoped.filter(token=token).exists())

    def describe(self, token: str, name: str, title: str | None) -> str:
        return _("child run “%(id)s”") % {"id": token.removeprefix(CHILD_PREFIX)}


class CancelTokens(TokenPrefix):
    """The reminders that the children of a large map are still to be cancelled."""

    prefixes = (CANCEL_PREFIX,)
    is_relayed = True

    def relay(self, signals: Mapping[int, str]) -> bool:
        try:
            with db.transaction():
                return cancelling.take_over(signals)
        except UnreadableValueError:
            # The reminders stay until their key is back. Other signals are routed meanwhile.
            return False


class MapPages(PageHooks):
    def awaited(self, checkpoint: Checkpoint, now: int, when: TimeFormatter) -> str | None:
        if checkpoint.kind != "map":
            return None
        return _("its “%(name)s” children, %(done)s of %(total)s done") % {**checkpoint.detail, "name": checkpoint.name}


@waiting.blocking
def _finish_cancelling(current: Pass, reminder: dict[str, Any]) -> None:
    with current.journal.fenced(), actors.cancelling_for(reminder.get("entry")):
        cancelling.cancel_with_descendants([current.run.run_id], Undo(reminder["undo"]))


@waiting.blocking
def _collect_without_replay(current: Pass, position: int) -> None:
    """Count the ended children of a map that is all the run waits for.

    If the map is still waiting, suspend the run here, which saves a replay.
    """
    with current.journal.fenced() as now:
        if current.journal.cancelling:
            return
        current.history = history.History([])
        state = map_calls.update_checkpoint(current, Entry(current.run.run_id, position, "map", ""), now)
    if state.status == "waiting":
        current.stop(outcomes.suspended(state.note, None))


def _close_children(truncation: Truncation) -> set[str]:
    """Cancel the children whose starts are removed, and return the tokens on which they would report."""
    groups = []
    tokens: set[str] = set()
    for ids in batches(list(truncation.results(truncation.removed, "child").values())):
        children = Run.unscoped.filter(pk__in=ids)
        groups.append(children)
        children.update(parent_token=Concat(Value(DISOWNED_PREFIX), F("pk")))
        tokens.update(CHILD_PREFIX + each for each in ids)
    for progress in (each.detail for each in truncation.removed if each.kind == "map" and each.detail):
        groups.append(maps.children_of(truncation.run.pk, progress))
        tokens.add(MAP_PREFIX + progress["prefix"])
    for group in groups:
        unfinished = [pk for pk, is_unfinished in lock_with_descendants(group).items() if is_unfinished]
        cancelling.cancel_with_descendants(unfinished, Undo.BEGUN)
    return tokens


HOOKS = (
    CheckpointKind("child", gettext_lazy("Child started")),
    CheckpointKind(
        "join",
        gettext_lazy("Wait for a child"),
        takes_signal=True,
        log_phrase="a result from {name!r}",
        plural=ngettext_lazy("%(count)s child run", "%(count)s child runs", "number"),
    ),
    CheckpointKind(
        "map", gettext_lazy("Fan-out"), plural=ngettext_lazy("%(count)s fan-out", "%(count)s fan-outs", "number")
    ),
    ParentHooks(),
    ChildHooks(),
    MapPassHooks(),
    ChildTokens(),
    CancelTokens(),
    MapPages(),
)
