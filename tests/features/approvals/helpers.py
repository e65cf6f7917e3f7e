"""What the tests of approvals share."""

from datetime import timedelta

import time_machine
from django import forms
from django.contrib.auth.models import Group

from django_durable import decide, parse_duration, start, tick, workflow

INBOX = "/admin/django_durable/approval/"
MARKUP = "<img src=x onerror=alert(1)>"


class LimitForm(forms.Form):
    limit = forms.DecimalField(max_value=100)
    team = forms.ModelChoiceField(Group.objects.all(), required=False)


def later(duration):
    """Time passes, and no worker looks."""
    return time_machine.travel(parse_duration(duration), tick=False)


def approve(approval, user, **more):
    return decide(approval.pk, user, approved=True, **more)


def fill_inbox(*requests):
    """Each is a title, details, and the hours until its deadline."""

    @workflow
    def asks_all(ctx):
        for title, details, hours in requests:
            ctx.request_approval(title, details=details, timeout=hours and timedelta(hours=hours))
        ctx.sleep("99d")

    start(asks_all)
    tick()


def sixty(urgent="Urgent"):
    claims = [(f"Claim {n}", {"employee": f"Person {n}"}, (n % 2 and 100 - n) or None) for n in range(59)]
    fill_inbox(*claims, (urgent, {"employee": "Émile Zola", "amount": "86.40 EUR"}, 2))
