"""The client's functions for async views."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from asgiref.sync import sync_to_async

from django_durable.client import approvals, failures, repairs, runs, schedules, signals, updates, upkeep, webhooks
from django_durable.client.streams import read_stream

P = ParamSpec("P")
R = TypeVar("R")


def twin(fn: Callable[P, R]) -> Callable[P, Coroutine[Any, Any, R]]:
    @functools.wraps(fn)
    async def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return await sync_to_async(fn)(*args, **kwargs)

    call.__name__ = call.__qualname__ = f"a{fn.__name__}"
    return call


astart = twin(runs.start)
aget_run = twin(runs.get_run)
acancel = twin(runs.cancel)
aretry = twin(runs.retry)
aschedule = twin(schedules.schedule)
aunschedule = twin(schedules.unschedule)
arewind = twin(repairs.rewind)
aforget = twin(repairs.forget)
adismiss = twin(failures.dismiss)
astats = twin(upkeep.stats)
asignal = twin(signals.signal)
asignal_with_start = twin(signals.signal_with_start)
abroadcast = twin(signals.broadcast)
aupdate = twin(updates.update)
aget_event = twin(updates.get_event)
aread_stream = twin(read_stream)
adecide = twin(approvals.decide)
awithdraw = twin(approvals.withdraw)
amint_webhook = twin(webhooks.mint_webhook)
arevoke_webhook = twin(webhooks.revoke_webhook)
