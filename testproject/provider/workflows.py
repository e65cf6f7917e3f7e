import json
from datetime import UTC, datetime
from decimal import Decimal
from urllib.request import ProxyHandler, Request, build_opener

from django.conf import settings
from standardwebhooks import Webhook

from django_durable import Context, current_step, start, step, workflow

LARGEST_PAYOUT = 100_000


class PayoutRefusedError(Exception):
    """Nothing was paid, and nothing will be."""


def create_payout(amount: str, callback_url: str, idempotency_key: str) -> None:
    """The provider's API."""
    if Decimal(amount) > LARGEST_PAYOUT:
        raise PayoutRefusedError(f"The largest payout is {LARGEST_PAYOUT} EUR.")
    start(provider_payout, {"amount": amount, "url": callback_url}, run_id=f"provider-{idempotency_key}")


def signed_headers(message_id: str, body: str) -> dict[str, str]:
    now = datetime.now(UTC)
    return {
        "webhook-id": message_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(settings.PROVIDER_SECRET).sign(message_id, now, body),
    }


@step(retries=8)
def call_back(url: str, body: str) -> int:
    headers = {"Content-Type": "application/json", **signed_headers(current_step().idempotency_key, body)}
    with build_opener(ProxyHandler({})).open(Request(url, body.encode(), headers), timeout=10) as response:
        return response.status


@workflow
def provider_payout(ctx: Context, payout: dict[str, str]) -> None:
    ctx.sleep("2s", name="settlement")
    ctx.step(call_back, payout["url"], json.dumps({"status": "paid", "amount": payout["amount"]}))
