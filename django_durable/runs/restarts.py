"""Replacing an ended run with a new one under the same id."""

import json
from typing import Any, NamedTuple

from django_durable import db
from django_durable.durations import Delay
from django_durable.runs import store
from django_durable.runs.run_model import Run
from django_durable.runs.store import NewRun, SharedColumns


class Start(NamedTuple):
    """All that `start()` was given, in a form that needs none of the workflow's code."""

    run: NewRun
    terms: SharedColumns
    delay: Delay

    def insert(self) -> list[dict[str, Any]]:
        return store.insert(self.terms, [self.run], self.delay)

    def dumps(self) -> str:
        return json.dumps([self.run.input, self.terms, self.delay])

    @staticmethod
    def loads(run_id: str, text: str) -> "Start":
        input, terms, delay = json.loads(text)
        return Start(NewRun(run_id, input), terms, Delay(*delay))


def restart(start: Start) -> list[dict[str, Any]]:
    """The new run's columns, or nothing if the old one turns out to have been revived or replaced."""
    with db.transaction():
        ended = Run.objects.filter(pk=start.run.run_id, workflow=start.terms["workflow"]).exclude(ended_at=None)
        return replace(start) if ended.locked().values_list("pk") else []


def replace(start: Start) -> list[dict[str, Any]]:
    """The caller holds the old run's row."""
    run = Run.objects.filter(pk=start.run.run_id)
    run.only("pk").delete()
    made = start.insert()
    # Signals that the old run left unread have been routed, and will not mark the new one.
    run.update(restartable=True)
    return made
