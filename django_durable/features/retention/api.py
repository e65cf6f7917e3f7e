"""The public function that forgets a subject."""

from contextlib import nullcontext
from typing import Any

from django.db.models import Model

from django_durable import db, tenancy
from django_durable.errors import ConfigError
from django_durable.features.retention import forgetting
from django_durable.log import logger
from django_durable.runs import actors
from django_durable.runs.run_model import Run


@db.needs_tables
def forget(subject: Model, *, all_tenants: bool | None = None, by: Any = None, reason: str = "") -> int:
    """Delete every run, schedule, unread signal, broadcast and webhook about `subject`. Unfinished runs are cancelled.

    Return the number of runs, descendants included. `by`, a user or a name, and `reason` are for the audit trail.

    It erases for the current tenant, or with `all_tenants=True` for every tenant. If no tenant is current, and only
    tenants have runs about the subject, it raises ConfigError. `all_tenants=False` turns that check off.
    """
    if not isinstance(all_tenants, bool | None):
        raise ConfigError(f"all_tenants={all_tenants!r} is not a boolean. Pass True or False.")
    if all_tenants is None:
        _report_skipped_tenants(subject)
    scope = tenancy.EVERY_TENANT._replace(tenant=tenancy.scope().tenant)
    with actors.acting(by=by, reason=reason), tenancy.within(scope) if all_tenants else nullcontext():
        return forgetting.forget(subject)


def _report_skipped_tenants(subject: Model) -> None:
    """Tell a caller with no tenant that tenants have data about the subject. Raise if it has no such run itself."""
    if not forgetting.would_skip_tenants(subject):
        return
    problem = f"Tenants have data about this {subject._meta.label}, and no tenant is current"
    remedy = (
        "Call forget() as the object's tenant. Or pass all_tenants=True if its key means the same object for "
        "every tenant, or all_tenants=False to delete only what has no tenant."
    )
    if not Run.objects.to_forget_with(subject).exists():
        raise ConfigError(f"{problem}, so nothing was deleted. {remedy}")
    logger.warning("%s, so their data stays. %s", problem, remedy)
