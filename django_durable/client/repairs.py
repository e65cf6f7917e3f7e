"""Rewinding and forgetting runs."""

from django.db.models import Model

from django_durable import db
from django_durable.store import forgetting, rewinds


@db.needs_tables
def rewind(run_id: str, to: int | str, *, redeliver: bool = True) -> None:
    """Make a run go again from a checkpoint: a position, or a name for its latest use. Raises RewindError."""
    rewinds.rewind(run_id, to, redeliver=redeliver)


@db.needs_tables
def forget(subject: Model) -> int:
    """Cancel and delete every run and schedule about `subject`. Returns how many runs, descendants included."""
    return forgetting.forget(subject)
