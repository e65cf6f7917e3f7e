"""Creating runs."""

import secrets
from typing import Any

from django_durable import db
from django_durable.db import run_sql
from django_durable.definition.workflows import Workflow


def new_generation() -> str:
    return secrets.token_hex(12)


def create(
    workflow: Workflow[Any],
    run_id: str,
    input: str,
    *,
    subject: tuple[str, str] | tuple[None, None] = (None, None),
    parent: tuple[str, str] | tuple[None, None] = (None, None),
) -> dict[str, Any] | None:
    """Insert a run that is due now, and return its columns. None if the id is taken."""
    columns = {
        "id": run_id,
        "workflow": workflow.name,
        "version": workflow.version,
        "queue": workflow.queue,
        "input": str(input),
        "generation": new_generation(),
        "subject_type": subject[0],
        "subject_id": subject[1],
        "parent_id": parent[0],
        "parent_token": parent[1],
    }
    for (created_at,) in run_sql.insert(**columns):
        db.notify()
        return {**columns, "created_at": created_at}
    return None
