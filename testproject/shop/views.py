from contextlib import suppress
from uuid import UUID, uuid4

from django.contrib import messages
from django.contrib.auth.decorators import login_required, permission_required
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from django_durable import RunNotFoundError, get_event, signal, start
from django_durable.models import Run
from testproject.shop.forms import ExpenseForm, OrderForm
from testproject.shop.models import Expense, Order, Subscription, Tenant
from testproject.shop.workflows.expenses import expense_claim
from testproject.shop.workflows.imports import import_contacts
from testproject.shop.workflows.loyalty import award
from testproject.shop.workflows.orders import express, fulfil
from testproject.shop.workflows.trials import TrialInput, trial


@login_required
def home(request: HttpRequest, **forms: object) -> HttpResponse:
    user, points = request.user, 0
    with suppress(RunNotFoundError):
        points = get_event(f"points-{user.pk}", "total", 0)
    orders = Order.objects.all() if user.has_perm("shop.change_order") else Order.objects.filter(customer=user)
    context = {
        "orders": orders.order_by("-pk")[:20],
        "subscriptions": Subscription.objects.filter(customer=user).order_by("-pk")[:20],
        "expenses": Expense.objects.filter(employee=user).order_by("-pk")[:20],
        "points": points,
        "order_form": OrderForm(initial={"item": "Desk lamp", "amount": "49.90"}),
        "expense_form": ExpenseForm(prefix="expense"),
    }
    return render(request, "shop/home.html", {**context, **forms})


@require_POST
@login_required
@transaction.atomic
def place_order(request: HttpRequest) -> HttpResponse:
    form = OrderForm(request.POST, instance=Order(customer=request.user))
    if not form.is_valid():
        return home(request, order_form=form)
    order = form.save()
    start(express if order.express else fulfil, order.pk, run_id=f"order-{order.pk}", subject=order)
    return _done(request, f"{order} is placed.")


@require_POST
@permission_required("shop.change_order")
def approve_order(request: HttpRequest, pk: int) -> HttpResponse:
    order = get_object_or_404(Order, pk=pk)
    signal(f"approve:{order.pk}", {"approved": "reject" not in request.POST}, idempotency_key="decision")
    return _done(request, f"Your decision on {order} was sent.")


@require_POST
@login_required
def cancel_order(request: HttpRequest, pk: int) -> HttpResponse:
    order = get_object_or_404(Order, pk=pk, customer=request.user)
    signal(f"cancel:{order.pk}", idempotency_key="cancel")
    return _done(request, f"{order} will be cancelled, unless it is on its way.")


@require_POST
@login_required
@transaction.atomic
def start_trial(request: HttpRequest) -> HttpResponse:
    subscription = Subscription.objects.create(customer=request.user)
    start(trial, TrialInput(subscription.pk, "15s"), run_id=f"trial-{subscription.pk}", subject=subscription)
    return _done(request, "Your trial has begun. It lasts 15 seconds.")


@require_POST
@login_required
def pay(request: HttpRequest, pk: int) -> HttpResponse:
    subscription = get_object_or_404(Subscription, pk=pk, customer=request.user)
    signal(f"paid:{subscription.pk}", {"plan": "monthly"}, idempotency_key="first-payment")
    return _done(request, "Thank you. The payment counts when the trial ends.")


@require_POST
@login_required
def add_points(request: HttpRequest) -> HttpResponse:
    award(request.user.pk, 10)
    return _done(request, "Ten points are on their way.")


@require_POST
@login_required
@transaction.atomic
def claim_expense(request: HttpRequest) -> HttpResponse:
    form = ExpenseForm(request.POST, prefix="expense", instance=Expense(employee=request.user))
    if not form.is_valid():
        return home(request, expense_form=form)
    expense = form.save()
    start(expense_claim, expense.pk, run_id=f"expense-{expense.pk}", subject=expense)
    return _done(request, f"Your claim has gone to {expense.team.manager}.")


@require_POST
@login_required
def withdraw_expense(request: HttpRequest, pk: int) -> HttpResponse:
    expense = get_object_or_404(Expense, pk=pk, employee=request.user)
    if expense.status != "submitted":
        return _done(request, f"It is too late to withdraw: the claim is {expense.status}.")
    signal(f"withdraw:{expense.pk}", idempotency_key="withdrawal")
    return _done(request, "The claim will be withdrawn, unless it has just been decided.")


@permission_required("shop.change_tenant")
def imports(request: HttpRequest) -> HttpResponse:
    latest = {
        each: Run.objects.for_subject(each).order_by("created_at").last() for each in Tenant.objects.order_by("name")
    }
    rows = [
        (tenant, run, run and run.children.filter(status="failed").order_by("ended_at"))
        for tenant, run in latest.items()
    ]
    busy = any(run and not run.ended_at for run in latest.values())
    return render(request, "shop/imports.html", {"rows": rows, "busy": busy, "key": uuid4()})


@require_POST
@permission_required("shop.change_tenant")
def start_import(request: HttpRequest, pk: int, key: UUID) -> HttpResponse:
    tenant = get_object_or_404(Tenant, pk=pk)
    # The key was made with the page, so a second click names the same run.
    start(import_contacts, tenant.pk, run_id=f"import-{tenant.pk}-{key.hex}", subject=tenant)
    return redirect("imports")


def _done(request: HttpRequest, message: str) -> HttpResponse:
    messages.info(request, message)
    return redirect("home")
