"""The public function that forgets a subject."""

from django.db.models import Model

from django_durable import db
from django_durable.features.retention import forgetting


@db.needs_tables
def forget(subject: Model) -> int:
    """Cancel and delete every run and schedule about `subject`. Return the number of runs, descendants included."""
    return forgetting.forget(subject)
