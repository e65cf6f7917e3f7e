"""Keeps a command that was given no tenant from passing over tenants' runs in silence."""

from collections.abc import Callable

from django.core.management.base import CommandError, OutputWrapper

from django_durable import tenancy
from django_durable.presentation.terminal import count_runs
from django_durable.runs.run_model import RunQuerySet


def report(select: Callable[[], RunQuerySet], stderr: OutputWrapper) -> None:
    """Say how many tenants' runs `select` would also find. Refuse the command if it finds no others."""
    if tenancy.scope() != tenancy.only(None):
        return
    with tenancy.within(tenancy.EVERY_TENANT):
        skipped = select().filter(tenant__isnull=False).count()
    if skipped:
        warn_or_refuse(f"{count_runs(skipped)} of tenants", stderr, finds_others=select().exists())


def warn_or_refuse(skipped: str, stderr: OutputWrapper, *, finds_others: bool) -> None:
    """Say what the command leaves out. Raise CommandError instead if that leaves it nothing to work on."""
    message = f"This leaves out {skipped}. Add --tenant NAME or --all-tenants."
    if not finds_others:
        raise CommandError(message)
    stderr.write(message)
