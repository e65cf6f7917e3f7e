"""The workflows behind the rows about streams."""

import time

from django_durable import Context, current_step, workflow


def chatter(count: int, per_second: int) -> None:
    """Each chunk is the time at which it was emitted."""
    emit, began = current_step().emit, time.monotonic()
    for sent in range(count):
        # In bursts of up to 5 ms, as tokens come from a socket.
        if (ahead := began + sent / per_second - time.monotonic()) > 0.005:
            time.sleep(ahead)
        emit(time.time())


@workflow
def streamer(ctx: Context, plan: tuple[int, int]) -> None:
    ctx.step(chatter, *plan)


@workflow
def silent(ctx: Context, seconds: int) -> None:
    ctx.step(time.sleep, seconds)
