"""A view for a provider that posts everything to one URL."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any

from asgiref.sync import async_to_sync
from django.conf import settings
from django.db import transaction
from django.http import HttpRequest, HttpResponseBase

from django_durable import conf, db, tenancy, tenant_names
from django_durable.errors import ConfigError
from django_durable.features.webhooks import deliveries, store
from django_durable.features.webhooks.calls import check_flags
from django_durable.names import digest
from django_durable.payloads import to_plain_json
from django_durable.presentation.http import bodies
from django_durable.presentation.http.routing import Refusal, SiteError, View, route


class _Declined(Exception):
    """Rolls back a delivery whose function has returned a response that is no success."""

    def __init__(self, response: HttpResponseBase) -> None:
        self.response = response


def webhook_endpoint(
    *, verifier: str, delivery_id: deliveries.IdReader | None = None, raw: bool = False
) -> Callable[[Callable[..., object]], View]:
    """Make a view of `fn(request, event)`, which runs once for each verified delivery, in a transaction.

    If `fn` returns a response, that is sent. Unless it is a 2xx, the transaction rolls back.
    """
    check_flags(raw=raw)
    _check_id_reader(verifier, delivery_id)

    def decorate(fn: Callable[..., object]) -> View:
        if not callable(fn) or inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise ConfigError("@webhook_endpoint goes on a function of (request, event), which does not yield.")

        def receive(request: HttpRequest, /, *args: Any, **kwargs: Any) -> HttpResponseBase:
            # Refuse a body that is too large or incomplete before verifying it.
            bodies.raw(request)
            accepted_by = deliveries.verify(verifier, request)
            event = deliveries.unwrapped(request, bodies.callback_value(request, raw=raw))
            if not raw:
                # A body that no signal could carry is the sender's fault. Refuse it here, so that it does not become an
                # error in `fn`.
                to_plain_json(event, "The callback's body")
            found_id = deliveries.id_of(delivery_id or deliveries.reader_of(accepted_by), request, event)
            if not found_id:
                raise Refusal(400, "no_delivery_id", "The callback has no delivery id. Send the provider's own.")
            scope = [_endpoint_name(fn, request), verifier, *map(str, args), *map(str, kwargs.values())]
            ids = [found_id, *deliveries.signed_ids(accepted_by, request)]
            keys = [digest(*scope, each) for each in ids]
            if tenancy.get() is not None:
                tenant = tenancy.current()
                if store.was_delivered_before_tenancy(keys, tenant):
                    return deliveries.answer(is_repeat=True)
                keys = [digest(tenant_names.prefix_of(tenant), *scope, each) for each in ids]
            responses = []
            try:
                is_new = store.deliver_once(keys, lambda: responses.append(_call(fn, request, event, *args, **kwargs)))
            except _Declined as declined:
                return declined.response
            return next(filter(None, responses), None) or deliveries.answer(is_repeat=not is_new)

        return functools.update_wrapper(route(POST=receive), fn, updated=())

    return decorate


def _check_id_reader(verifier: str, given: object) -> None:
    """Raise ConfigError if there is no way to read a delivery id, or if `given` is not a sync function."""
    if not hasattr(conf.verifier(verifier), "delivery_id") and given is None:
        raise ConfigError(
            f"The verifier {verifier!r} knows no delivery id, so a repeat could not be told. "
            'Pass one, such as delivery_id=lambda request, event: event["id"].'
        )
    if given is not None and (not callable(given) or inspect.iscoroutinefunction(given)):
        raise ConfigError(f"delivery_id={given!r} is not a sync function. Pass one of (request, event).")


def _endpoint_name(fn: Callable[..., object], request: HttpRequest) -> str:
    """Return the name that keeps this endpoint's delivery ids apart from those of other endpoints."""
    name = getattr(fn, "__qualname__", "<object>")
    # Lambdas, and the functions that one factory makes, share a name, and would drop each other's deliveries.
    return request.path_info if "<" in name or inspect.ismethod(fn) else f"{fn.__module__}.{name}"


def _call(fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> HttpResponseBase | None:
    """Call the endpoint's function, sync or async, and return its response if it gives one.

    Raise _Declined for a response that is no success, and wrap any error in SiteError.
    The call is also inside a transaction on each other database that has ATOMIC_REQUESTS.
    """
    try:
        with ExitStack() as stack:
            # The other databases commit before the delivery id does, so a failure between the commits repeats a
            # delivery and loses none.
            for alias, database in settings.DATABASES.items():
                if database.get("ATOMIC_REQUESTS") and alias != db.alias():
                    stack.enter_context(transaction.atomic(alias))
            result = fn(*args, **kwargs)
            if inspect.isawaitable(result):
                # The coroutine's queries come back to this thread, and so run in this transaction.
                result = async_to_sync(_finish)(result)
            response = result if isinstance(result, HttpResponseBase) else None
            if response is not None and not 200 <= response.status_code < 300:
                raise _Declined(response)
    except _Declined:
        raise
    except Exception as error:
        raise SiteError(error) from None
    return response


async def _finish(result: Awaitable[object]) -> object:
    return await result
