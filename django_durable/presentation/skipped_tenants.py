"""Keeps a command that was given no tenant from passing over tenants' runs in silence."""

from collections.abc import Callable

from django.core.management.base import CommandError, OutputWrapper

from django_durable import tenancy
from django_durable.presentation.terminal import count_runs
from django_durable.runs.run_model import RunQuerySet


def report(select: Callable[[], RunQuerySet], stderr: OutputWrapper) -> bool:
    """Say how many tenants' runs `select` would also find, and return whether there are any.

    Refuse the command if it finds no others.
    """
    if tenancy.scope() != tenancy.only(None):
        return False
    with tenancy.within(tenancy.EVERY_TENANT):
        skipped = select().filter(tenant__isnull=False).count()
    if not skipped:
        return False
    message = f"This leaves out {count_runs(skipped)} of tenants. Add --tenant NAME or --all-tenants."
    if not select().exists():
        raise CommandError(message)
    stderr.write(message)
    return True
