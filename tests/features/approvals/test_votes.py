"""Which votes count, and what is stored with them."""

import pytest
from django import forms
from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied

from django_durable import decide, rewind, start, workflow
from django_durable.models import Approval, Run


class RewindsMeanwhile(forms.Form):
    def clean(self):
        rewind(Run.objects.get().pk, 2)


class Amount(forms.Form):
    amount = forms.IntegerField()


@pytest.fixture
def escalated(durable):
    """Start a run that asks Ann and Bob, and after a day Cy too. Returns the three."""

    def begin(**options):
        users = [User.objects.create_user(name) for name in ("ann", "bob", "cy")]
        *first, last = (user.pk for user in users)

        @workflow
        def asks(ctx):
            approval = ctx.request_approval("Go?", users=first, **options)
            ctx.sleep("1 day")
            approval.escalate(users=[last])
            approval.wait()

        start(asks), durable.drain()
        return users

    return begin


def test_a_vote_is_refused_if_a_rewind_removes_its_approver_meanwhile(durable, escalated):
    *_, cy = escalated(form=RewindsMeanwhile)
    durable.advance("1 day")
    with pytest.raises(PermissionDenied):
        decide(Approval.objects.get().pk, cy, approved=True)
    assert Approval.objects.get().status == "open"


def test_a_vote_from_before_an_escalation_outlasts_its_rewind_although_the_voter_has_left(durable, escalated):
    ann, *_ = escalated(quorum=2)
    decide(Approval.objects.get().pk, ann, approved=True)
    durable.advance("1 day")
    User.objects.filter(pk=ann.pk).update(is_active=False)
    rewind(Run.objects.get().pk, 3)
    assert Approval.objects.get().in_favour == 1


def test_a_rejection_keeps_an_amount_of_zero(escalated):
    ann, *_ = escalated(form=Amount)
    assert decide(Approval.objects.get().pk, ann, approved=False, data={"amount": 0}).data == {"amount": 0}


@pytest.mark.parametrize("given", [{"users": []}, {"groups": ()}, {"users": set(), "groups": []}], ids=str)
def test_an_empty_list_of_approvers_does_not_open_the_approval_to_others(durable, given):
    run = start(workflow(name="asks")(lambda ctx: ctx.request_approval("Go?", **given).wait())).wait()
    assert run.error.startswith("ConfigError: The approval is addressed to nobody") and not Approval.objects.exists()


def test_an_empty_list_beside_other_approvers_is_accepted(durable):
    start(workflow(name="asks")(lambda ctx: ctx.request_approval("Go?", users=[], groups=["finance"]).wait()))
    durable.drain()
    assert [each.name for each in Approval.objects.get().approvers.all()] == ["finance"]
