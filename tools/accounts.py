"""Tenants by row, as docs/how-to/tenants.md sets them up. The chaos campaign and the benchmarks use them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from django_durable import Tenancy

account: ContextVar[str | None] = ContextVar("account", default=None)


class Accounts(Tenancy):
    def current(self) -> str | None:
        return account.get()

    @contextmanager
    def activate(self, tenant: str | None) -> Iterator[None]:
        token = account.set(tenant)
        try:
            yield
        finally:
            account.reset(token)
