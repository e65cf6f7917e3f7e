from decimal import Decimal

from django.contrib.auth.models import User
from django.core.management.base import BaseCommand
from django.db import transaction

from django_durable import start
from testproject.shop.models import Contact, Expense, Order, Subscription, Team, Tenant
from testproject.shop.workflows import expenses, loyalty, orders, reports, trials


def add_tenant(name: str, contacts: int) -> None:
    tenant, created = Tenant.objects.get_or_create(name=name)
    if created:
        emails = [f"person{n}{' at ' if n % 125 == 20 else '@'}example.com" for n in range(1, contacts + 1)]
        Contact.objects.bulk_create(Contact(tenant=tenant, email=email) for email in emails)


class Command(BaseCommand):
    help = "Create the demo's logins and start its sample runs, unless that was done before."

    @transaction.atomic
    def handle(self, *args: object, **options: object) -> None:
        add_tenant("Acme", contacts=500)
        add_tenant("Tiny", contacts=5)
        if Team.objects.exists():
            return
        admin = User.objects.create_superuser("admin", "admin@example.com", "admin")
        manager = User.objects.create_user("manager", "manager@example.com", "manager", is_staff=True)
        employee = User.objects.create_user("employee", "employee@example.com", "employee")

        for item, amount, express in [("Desk lamp", "49.90", False), ("Kettle", "29.00", True), ("Piano", "950", True)]:
            order = Order.objects.create(customer=admin, item=item, amount=Decimal(amount), express=express)
            start(orders.express if express else orders.fulfil, order.pk, run_id=f"order-{order.pk}", subject=order)

        subscription = Subscription.objects.create(customer=admin)
        trial = trials.TrialInput(subscription.pk, "15s")
        start(trials.trial, trial, run_id=f"trial-{subscription.pk}", subject=subscription)

        team = Team.objects.create(name="Support", manager=manager)
        expense = Expense.objects.create(employee=employee, team=team, purpose="Train to Lyon", amount=Decimal("86.40"))
        start(expenses.expense_claim, expense.pk, run_id=f"expense-{expense.pk}", subject=expense)

        loyalty.award(admin.pk, 10)
        start(reports.sales_report, run_id="first-report")
