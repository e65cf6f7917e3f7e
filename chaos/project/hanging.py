"""Workflows whose code never returns. Neither names a lock or an event, so both start on the shared workflow thread."""

import logging
import queue
import threading

from django.conf import settings

from chaos import ledger
from chaos.project.steps import atomic
from chaos.worker_plans import Plan
from django_durable import Context, bounds, workflow

# Few workers of the campaign live for as long as the usual limit.
bounds.WORKFLOW_CODE_SECONDS = 2

_replies: queue.Queue[None] = queue.Queue()


def _note_takeover(record: logging.LogRecord) -> bool:
    """Filter the engine's log, to tell the checker which runs lost their lease."""
    if str(record.msg).endswith(" taken over"):
        ledger.note(settings.FOLDER, "takeover", run=vars(record)["run_id"])
    return True


logging.getLogger("django_durable").addFilter(_note_takeover)


def _note_hang(ctx: Context) -> None:
    ledger.note(settings.FOLDER, "hang", run=ctx.run_id, thread=threading.current_thread().name)


@workflow
def spinner(ctx: Context, plan: Plan) -> None:
    ctx.step(atomic, 0)
    _note_hang(ctx)
    while True:
        pass


@workflow
def sleeper(ctx: Context, plan: Plan) -> None:
    ctx.step(atomic, 0)
    _note_hang(ctx)
    _replies.get()
