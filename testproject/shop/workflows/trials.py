"""A free trial, written with the builder."""

from dataclasses import dataclass

from django_durable import State, create_workflow
from testproject.shop.models import Subscription


@dataclass
class TrialInput:
    subscription_id: int
    length: str = "14d"


def provision(s: State) -> None:
    Subscription.objects.filter(pk=s.input.subscription_id).update(status="trial")


def convert(s: State) -> str:
    status = "paid" if s.steps["paid"] else "expired"
    Subscription.objects.filter(pk=s.input.subscription_id).update(status=status)
    return status


trial = (
    create_workflow("trial", input=TrialInput)
    .step("start-trial", provision)
    .sleep("trial-period", lambda s: s.input.length)
    .wait_for_signal("paid", lambda s: f"paid:{s.input.subscription_id}", timeout="7d", on_timeout=None)
    .step("charge-or-expire", convert)
)
