"""The public function that forgets a subject."""

from contextlib import nullcontext
from typing import Any

from django.db.models import Model

from django_durable import db, tenancy
from django_durable.errors import ConfigError
from django_durable.features.retention import forgetting
from django_durable.runs import actors


@db.needs_tables
def forget(subject: Model, *, all_tenants: bool | None = None, by: Any = None, reason: str = "") -> int:
    """Delete every run, schedule, unread signal, broadcast and webhook about `subject`. Unfinished runs are cancelled.

    Return the number of runs, descendants included. `by`, a user or a name, and `reason` are for the audit trail.

    `all_tenants=True` erases it for every tenant, and `False` for the current one only. With neither, and no current
    tenant, raise ConfigError if a tenant has something about the subject.
    """
    if not isinstance(all_tenants, bool | None):
        raise ConfigError(f"all_tenants={all_tenants!r} is not a boolean. Pass True or False.")
    if all_tenants is None and forgetting.would_skip_tenants(subject):
        raise ConfigError(
            f"Tenants have data about this {subject._meta.label}, and no tenant is current, so nothing was deleted. "
            "Call forget() as the object's tenant. Or pass all_tenants=True if its key means the same object for "
            "every tenant, or all_tenants=False to delete only what has no tenant."
        )
    scope = tenancy.EVERY_TENANT._replace(tenant=tenancy.scope().tenant)
    with actors.acting(by=by, reason=reason), tenancy.within(scope) if all_tenants else nullcontext():
        return forgetting.forget(subject)
