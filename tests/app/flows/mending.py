"""A workflow that an operator has to see through."""

from django_durable import current_step, workflow
from tests.app.models import Mark


def charge_card():
    if Mark.objects.get_or_create(key=current_step().idempotency_key)[1]:
        raise ConnectionError("The bank did not answer.")


def release_stock():
    pass


@workflow
def mended(ctx):
    try:
        ctx.step(charge_card)
    finally:
        ctx.step(release_stock)
    return [100 // ctx.on_update("guests"), ctx.wait_for_signal("approve:mended")]
