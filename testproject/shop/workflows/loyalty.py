"""An accumulator: one run for each customer, for ever."""

from django_durable import Context, signal_with_start, workflow


def award(user_id: int, points: int) -> None:
    signal_with_start(loyalty, 0, run_id=f"points-{user_id}", token=f"points-{user_id}", payload=points)


@workflow
def loyalty(ctx: Context, total: int) -> None:
    for _ in range(50):
        total += ctx.wait_for_signal(ctx.run_id, schema=int)
        ctx.set_event("total", total)
    ctx.continue_as_new(total)
