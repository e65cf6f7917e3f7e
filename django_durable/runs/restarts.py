"""Replacing an ended run with a new one under the same id."""

import json
from typing import Any, NamedTuple

from django_durable import db, hooks
from django_durable.durations import Delay
from django_durable.runs import orphans, store
from django_durable.runs.actors import AuditTrail
from django_durable.runs.hooks import RunHooks
from django_durable.runs.run_model import Run
from django_durable.runs.store import NewRun, SharedColumns

# The columns that a `Start` lacks if it was stored in format 2.
_NOT_IN_FORMAT_2 = dict.fromkeys(("subject_db", "tenant", "began_with_tenancy", "labels_json"))


class Start(NamedTuple):
    """Everything that `start()` was given, in a form that can be stored and used without the workflow's code."""

    run: NewRun
    shared_columns: SharedColumns
    delay: Delay

    def insert(self) -> list[dict[str, Any]]:
        return store.insert(self.shared_columns, [self.run], self.delay)

    def dumps(self) -> str:
        return json.dumps([self.run.input, self.shared_columns, self.delay])

    @staticmethod
    def loads(run_id: str, text: str) -> "Start":
        input, shared, delay = json.loads(text)
        return Start(NewRun(run_id, input), {**_NOT_IN_FORMAT_2, **shared}, Delay(*delay))


def restart(start: Start) -> list[dict[str, Any]]:
    """Lock the ended run that has this id, replace it, and return the new run's columns.

    Return an empty list if the old run has meanwhile been reopened or replaced.
    """
    with db.transaction():
        ended = Run.unscoped.filter(pk=start.run.run_id, workflow=start.shared_columns["workflow"]).exclude(
            ended_at=None
        )
        return replace(start) if ended.locked().values_list("pk") else []


def replace(start: Start) -> list[dict[str, Any]]:
    """Delete the old run, insert the new one, and return its columns. The caller must have locked the old run's row."""
    for each in hooks.of(RunHooks):
        each.on_restart(start.run.run_id)
    orphans.pass_on_subjects([start.run.run_id])
    run = Run.unscoped.filter(pk=start.run.run_id)
    with hooks.only(AuditTrail).kept_across_restart(start.run.run_id):
        run.only("pk").delete()
        inserted = start.insert()
    # Mark the new run here. The signals that the old run left unread are already routed, so the router will not.
    run.update(restartable=True)
    return inserted
