"""`manage.py durable forget`."""

from argparse import ArgumentParser
from collections.abc import Callable
from typing import Any

from django.core.management.base import CommandError, OutputWrapper

from django_durable.features.retention import api, forgetting
from django_durable.presentation import skipped_tenants
from django_durable.presentation.terminal import Report, add_actor_options, add_noinput, confirm, count_runs
from django_durable.runs.run_model import Run


def add_actions(action: Callable[..., ArgumentParser]) -> None:
    """Add the `forget` subcommand. `action` creates a subcommand's parser."""
    sub = action("forget", "Cancel and delete every run about an object. Asks first.")
    sub.add_argument("model", help="Such as shop.Order.")
    sub.add_argument("pk", help="The object's primary key. The object may be gone.")
    sub.add_argument("--database", metavar="ALIAS", help="The object's database (the one that its model writes to).")
    sub.add_argument("--dry-run", action="store_true", help="Only count.")
    add_noinput(sub)
    add_actor_options(sub)


def forget(stderr: OutputWrapper, options: dict[str, Any]) -> Report:
    """Forget the object that the options name, after asking. With --dry-run, only count its runs."""
    label = options["model"]
    pk = options["pk"]
    subject = forgetting.unsaved_subject(label, pk, options["database"])
    count = Run.objects.to_forget_with(subject).count()
    if forgetting.would_skip_tenants(subject):
        skipped_tenants.warn_or_refuse("what tenants have about the object", stderr, finds_others=count > 0)
    found = f"{count_runs(count)} about {label} {pk}"
    if options["dry_run"]:
        return {"runs": count, "dry_run": True}, [f"Would delete {found}, with any descendants and schedules."]
    if options["asks"] and not confirm(stderr, f"Delete {found} for good, with any descendants and schedules?"):
        raise CommandError("Nothing was deleted. To go on without being asked, add --noinput.")
    deleted = api.forget(subject, all_tenants=False)
    return {"runs": deleted, "dry_run": False}, [f"Deleted {count_runs(deleted)}."]
