"""An expense claim: an approval with reminders, a withdrawal, and a payout that is confirmed by a webhook."""

from typing import Any, NoReturn

from django.core.mail import send_mail

from django_durable import ApprovalClosedError, Context, current_step, step, workflow
from testproject.provider.workflows import create_payout
from testproject.shop.forms import BookingForm
from testproject.shop.models import Expense


@workflow
def expense_claim(ctx: Context, expense_id: int) -> str:
    claim = ctx.step(describe, expense_id)
    approval = ctx.request_approval(
        claim["title"], details=claim["details"], form=BookingForm, users=[claim["manager"]], timeout="4 days"
    )
    ctx.step(email_manager, expense_id, "Please decide", approval.url)

    def remind_daily() -> NoReturn:
        while True:
            ctx.sleep("1 day")
            ctx.step(email_manager, expense_id, "Reminder", approval.url)

    try:
        first, value = ctx.race(
            {
                "decision": approval.wait,
                "withdrawal": lambda: ctx.wait_for_signal(f"withdraw:{expense_id}"),
                "reminders": remind_daily,
            }
        )
    except ApprovalClosedError:
        return ctx.step(set_status, expense_id, "expired")

    decision = value if first == "decision" else approval.close()
    if decision is None:
        return ctx.step(set_status, expense_id, "withdrawn")
    if not decision.approved:
        return ctx.step(set_status, expense_id, "rejected")

    ctx.step(set_status, expense_id, "approved")
    hook = ctx.webhook(verifier="provider")
    ctx.step(request_payout, expense_id, hook.url)
    return ctx.step(set_status, expense_id, hook.wait(timeout="7 days")["status"])


def describe(expense_id: int) -> dict[str, Any]:
    expense = Expense.objects.get(pk=expense_id)
    details = {"employee": str(expense.employee), "team": str(expense.team), "amount": f"{expense.amount} EUR"}
    return {"title": f"Expense: {expense}", "details": details, "manager": expense.team.manager_id}


@step(retries=5)
def email_manager(expense_id: int, subject: str, url: str) -> None:
    expense = Expense.objects.get(pk=expense_id)
    send_mail(f"{subject}: expense {expense.pk}", f"{expense}\n{url}", None, [expense.team.manager.email])


@step(retries=5)
def request_payout(expense_id: int, callback_url: str) -> None:
    create_payout(str(Expense.objects.get(pk=expense_id).amount), callback_url, current_step().idempotency_key)


def set_status(expense_id: int, status: str) -> str:
    Expense.objects.filter(pk=expense_id).update(status=status)
    return status
