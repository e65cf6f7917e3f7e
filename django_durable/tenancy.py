"""Which tenant the calling code acts for, and whose rows it may see. With no TENANCY, all of this does nothing."""

import reprlib
import uuid
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

from django.core.exceptions import PermissionDenied
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.http import HttpRequest
from django.utils.module_loading import import_string

from django_durable import bounds, conf
from django_durable.errors import ConfigError, type_and_message
from django_durable.names import check_name


class Tenancy:
    """Tells the app about a site's tenants. Name a subclass in DURABLE["TENANCY"].

    A tenant is known by a text that never changes and is never reused, such as its primary key. One instance serves all
    of a process's threads.
    """

    # False if each tenant has its own table of users. An approval can then be decided only under its own tenant.
    shares_users = True
    # Set this if `activate` never blocks, and uses no connection or thread-local. Async steps then need no thread.
    uses_only_context_variables = False

    def current(self) -> str | None:
        """Return the tenant of the calling code, or None. It is called often, so it should make no query."""
        raise NotImplementedError

    def activate(self, tenant: str) -> AbstractContextManager[object]:
        """Return a context manager within which `tenant` is current. Raise if there is no such tenant."""
        raise NotImplementedError

    def deactivate(self) -> AbstractContextManager[object]:
        """Return a context manager within which no tenant is current. The default is `activate(None)`."""
        return self.activate(None)  # type: ignore[arg-type]

    def visible_to(self, request: HttpRequest) -> Collection[str | None] | None:
        """Return the tenants whose rows this request may see and change, or None for all.

        In the collection, None stands for the rows that have no tenant.
        """
        tenant = self.current()
        is_superuser = getattr(getattr(request, "user", None), "is_superuser", False)
        return None if tenant is None and is_superuser else [tenant]

    def base_url(self, tenant: str) -> str | None:
        """Return the start of the tenant's links to approvals and webhooks, or None for DURABLE["BASE_URL"]."""
        return None


class Scope(NamedTuple):
    """What a request or a command may reach."""

    # None means every tenant. A member of None means the rows that have no tenant.
    visible: frozenset[str | None] | None
    # The tenant of new rows, and of names such as tokens.
    tenant: str | None


EVERY_TENANT = Scope(None, None)
NO_ROWS = Scope(frozenset(), None)

# Set by the admin, the routes and the command. While it is None, the scope is the site's current tenant.
_scope: ContextVar[Scope | None] = ContextVar("django_durable.scope", default=None)


@cache
def get() -> Tenancy | None:
    """Return the site's `Tenancy`, or None if it has none."""
    path = conf.get().tenancy
    if path is None:
        return None
    about = f'DURABLE["TENANCY"] is {path!r}, which'
    try:
        found = import_string(path)
        site = found() if isinstance(found, type) and issubclass(found, Tenancy) else None
    except Exception as error:
        raise ConfigError(
            f"{about} cannot be loaded: {type_and_message(error)}. "
            "Give the dotted path of a class that takes no arguments."
        ) from error
    if site is None:
        raise ConfigError(f"{about} is not a subclass of django_durable.Tenancy. Derive it from that.")
    for name in ("current", "activate"):
        if getattr(found, name) is getattr(Tenancy, name):
            raise ConfigError(f"{about} has no {name}() method. Add one.")
    return site


@receiver(setting_changed)
def _clear_cache(setting: str, **kwargs: Any) -> None:
    if setting == "DURABLE":
        get.cache_clear()


def check_tenant(value: object) -> str:
    """Return a tenant as text. A whole number or a UUID counts as its text."""
    is_key = isinstance(value, int | uuid.UUID) and not isinstance(value, bool)
    tenant = check_name(str(value) if is_key else value, "tenant")
    if len(tenant) > bounds.TENANT_LENGTH:
        raise ConfigError(
            f"The tenant {reprlib.repr(tenant)} has {len(tenant)} characters; the limit is {bounds.TENANT_LENGTH}. "
            "Use its primary key."
        )
    return tenant


def active() -> str | None:
    """Return the tenant that the site itself says is current."""
    site = get()
    tenant = site.current() if site else None
    return None if tenant is None else check_tenant(tenant)


def scope() -> Scope:
    """Return the scope of the calling code."""
    if get() is None:
        return EVERY_TENANT
    found = _scope.get()
    return only(active()) if found is None else found


def only(tenant: str | None) -> Scope:
    """Return the scope of one tenant."""
    return Scope(frozenset([tenant]), tenant)


def current() -> str | None:
    """Return the tenant for a row that is about to be written. Raise PermissionDenied if it is out of scope."""
    visible, tenant = scope()
    if visible is not None and tenant not in visible:
        raise PermissionDenied("This account may not act for the current tenant.")
    return tenant


def is_visible(tenant: str | None) -> bool:
    """Return whether the tenant's rows are in the caller's scope."""
    visible = scope().visible
    return visible is None or tenant in visible


def sees_several() -> bool:
    """Return whether the site has tenants, and the caller's scope has more than one."""
    visible = scope().visible
    return get() is not None and (visible is None or len(visible) > 1)


def scope_of(request: HttpRequest) -> Scope:
    """Return the scope that `Tenancy.visible_to` gives to the request."""
    site = get()
    if site is None:
        return EVERY_TENANT
    allowed = site.visible_to(request)
    if allowed is None:
        return Scope(None, active())
    if isinstance(allowed, str):
        raise ConfigError(f"{type(site).__name__}.visible_to() returned one text. Return a list of tenants.")
    return Scope(frozenset(None if each is None else check_tenant(each) for each in allowed), active())


@contextmanager
def within(new: Scope | None) -> Iterator[None]:
    """Set the scope for a block. With None, it is the site's current tenant again."""
    token = _scope.set(new)
    try:
        yield
    finally:
        _scope.reset(token)


def has_scope() -> bool:
    """Return whether the caller is in a `within` block."""
    return _scope.get() is not None


def change_scope(new: Scope) -> None:
    """Set the scope for the rest of the enclosing `within` block."""
    _scope.set(new)


def narrow_to(tenant: str | None) -> None:
    """Act for one tenant alone, for the rest of the enclosing `within` block if there is one."""
    if has_scope():
        change_scope(only(tenant))


@contextmanager
def activated(tenant: str | None) -> Iterator[None]:
    """Make the tenant current for the site's own code, such as a step, a form or a validator."""
    site = get()
    if site is None:
        if tenant is not None:
            raise ConfigError(f'This belongs to tenant {tenant!r}, and DURABLE["TENANCY"] is not set. Set it.')
        yield
        return
    with within(None):
        if active() == tenant:
            yield
            return
        with site.deactivate() if tenant is None else site.activate(tenant):
            # A site may fall back on a default tenant when the one that it is asked for has been deleted.
            if active() != tenant:
                raise ConfigError(
                    f"{type(site).__name__} was asked to activate tenant {tenant!r}, and current() then gave "
                    f"{active()!r}. Make the two agree."
                )
            yield


def activated_if_any(tenant: str | None) -> AbstractContextManager[None]:
    """Do the same as `activated`, but with None leave the current tenant as it is."""
    return nullcontext() if tenant is None else activated(tenant)
