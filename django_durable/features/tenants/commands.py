"""`manage.py durable adopt` and `forget-tenant`, and the options with which any subcommand chooses its tenant."""

from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from django.core.management.base import CommandError, OutputWrapper

from django_durable import conf, tenancy
from django_durable.errors import FAILURES, ConfigError, type_and_message
from django_durable.features.tenants import adoption, removal
from django_durable.presentation.terminal import Report, add_noinput, confirm, count_runs

# Without --tenant these look after the whole site. Any other subcommand then sees only the rows that have no tenant.
_SITE_WIDE = ("adopt", "check", "forget-tenant", "prune", "reencrypt", "stats")
# These add rows, so their tenant has to exist. The others also serve for a tenant that has been deleted.
_ADDING = ("broadcast", "signal", "start", "set", "run")


def add_options(parser: ArgumentParser) -> None:
    """Add --tenant and --all-tenants to a subcommand."""
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--tenant", default=SUPPRESS, help="Act for this tenant.")
    which.add_argument("--all-tenants", action="store_true", default=SUPPRESS, help="See every tenant's rows.")


def add_actions(action: Callable[..., ArgumentParser]) -> None:
    """Add the subcommands. `action` creates a subcommand's parser."""
    sub = action("adopt", "Give a tenant to the rows that were stored before TENANCY was set.")
    sub.add_argument(
        "--by", dest="function", required=True, metavar="PATH", help="A function from a row to its tenant, or None."
    )
    sub.add_argument("--dry-run", action="store_true", help="Only count.")
    add_noinput(action("forget-tenant", "Cancel and delete all that is stored for a tenant. Asks first.", "name"))


@contextmanager
def scope_for(options: dict[str, Any]) -> Iterator[None]:
    """Set the scope that the subcommand and its options ask for."""
    with ExitStack() as stack:
        if options.get("tenant") is not None:
            _require_tenancy("--tenant")
            tenant = tenancy.check_tenant(options["tenant"].strip())
            try:
                stack.enter_context(tenancy.activated(tenant))
            except FAILURES as error:
                if (options.get("verb") or options["action"]) in _ADDING or not removal.has_rows(tenant):
                    reason = type_and_message(error)
                    raise ConfigError(f"Tenant {tenant!r} cannot be activated: {reason} Check its name.") from error
            stack.enter_context(tenancy.within(tenancy.only(tenant)))
        elif options.get("all_tenants") or (options["action"] in _SITE_WIDE and tenancy.active() is None):
            stack.enter_context(tenancy.within(tenancy.EVERY_TENANT))
        yield


def _require_tenancy(what: str) -> None:
    if tenancy.get() is None:
        raise ConfigError(f'{what} needs DURABLE["TENANCY"], which is not set.')


def adopt(options: dict[str, Any]) -> Report:
    """Adopt the rows, and report those that could not be."""
    _require_tenancy("adopt")
    job = adoption.Adoption(conf.load_function(options["function"].strip(), "--by"), options["dry_run"])
    job.adopt_all()
    counts = {kind: job.adopted[kind] for kind in ("runs", "schedules", "webhooks", "signals")}
    listed = ", ".join(f"{count:,} {kind}" for kind, count in counts.items())
    left = adoption.unfinished_without_tenant()
    messages = adoption.messages_without_tenant()
    lines = [
        *(f"Not adopted: {each}" for each in job.problems),
        f"{'Would adopt' if job.dry_run else 'Adopted'} {listed}.",
        f"Unfinished runs from before TENANCY that have no tenant: {left:,}.",
        f"Webhooks and unread signals that have no tenant, and so reach no tenant's run: {messages:,}.",
    ]
    return {**counts, "problems": job.problems, "unfinished": left, "messages": messages, "dry_run": job.dry_run}, lines


def forget_tenant(stderr: OutputWrapper, options: dict[str, Any]) -> Report:
    """Delete a tenant's rows, after asking."""
    _require_tenancy("forget-tenant")
    tenant = tenancy.check_tenant(options["name"].strip())
    if not tenancy.is_visible(tenant):
        raise ConfigError(f"This command acts for another tenant than {tenant!r}.")
    if options["asks"] and not confirm(stderr, f"Delete all runs, schedules, webhooks and signals of {tenant!r}?"):
        raise CommandError("Nothing was deleted. To go on without being asked, add --noinput.")
    deleted = removal.forget_tenant(tenant)
    return {"runs": deleted}, [f"Deleted {count_runs(deleted)}, and all else of tenant {tenant!r}."]
