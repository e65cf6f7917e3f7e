from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from uuid import UUID, uuid4

from django.contrib import messages
from django.contrib.auth.decorators import login_required, permission_required
from django.core.paginator import Paginator
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render

from django_durable import RunNotFoundError, get_event, signal, start
from django_durable.models import Run
from testproject.shop.forms import ExpenseForm, OrderForm, TrialForm
from testproject.shop.models import Expense, Order, Subscription, Tenant
from testproject.shop.workflows.expenses import expense_claim, withdraw_claim
from testproject.shop.workflows.imports import import_contacts
from testproject.shop.workflows.loyalty import award
from testproject.shop.workflows.orders import express, fulfil
from testproject.shop.workflows.trials import TrialInput, trial


def button(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    """Only a POST acts. Someone whose session had ended comes back from the login with a GET."""

    @wraps(view)
    def guarded(request: HttpRequest, **arguments: object) -> HttpResponse:
        if request.method == "POST":
            return view(request, **arguments)
        return _done(request, "Nothing was sent. Please try again.")

    return guarded


@login_required
def home(request: HttpRequest, **forms: object) -> HttpResponse:
    user, points = request.user, 0
    with suppress(RunNotFoundError):
        points = get_event(f"points-{user.pk}", "total", 0)
    orders = Order.objects.all() if user.has_perm("shop.change_order") else Order.objects.filter(customer=user)
    lists = {
        "orders": orders,
        "subscriptions": Subscription.objects.filter(customer=user),
        "expenses": Expense.objects.filter(employee=user),
    }
    context = {
        **{name: Paginator(rows.order_by("-pk"), 20).get_page(request.GET.get(name)) for name, rows in lists.items()},
        "points": points,
        "order_form": OrderForm(initial={"item": "Desk lamp", "amount": "49.90"}),
        "expense_form": ExpenseForm(prefix="expense"),
        "trial_form": TrialForm(prefix="trial"),
    }
    return render(request, "shop/home.html", {**context, **forms})


@button
@login_required
@transaction.atomic
def place_order(request: HttpRequest) -> HttpResponse:
    form = OrderForm(request.POST)
    if not form.is_valid():
        return home(request, order_form=form)
    order, is_new = form.save_once(customer=request.user)
    if is_new:
        start(express if order.express else fulfil, order.pk, run_id=f"order-{order.pk}", subject=order)
    return _done(request, f"{order} is placed.")


@button
@permission_required("shop.change_order")
@transaction.atomic
def approve_order(request: HttpRequest, pk: int) -> HttpResponse:
    order = get_object_or_404(Order.objects.select_for_update(), pk=pk)
    if order.status in ("placed", "charged"):
        return _done(request, f"{order} does not need approval now.")
    if order.status != "needs approval":
        return _done(request, f"Already {order.status}.")
    outcome = "rejected" if "reject" in request.POST else "approved"
    Order.objects.filter(pk=pk).update(status=outcome)
    signal(f"approve:{order.pk}", {"approved": outcome == "approved"})
    return _done(request, f"{order} is {outcome}.")


@button
@login_required
def cancel_order(request: HttpRequest, pk: int) -> HttpResponse:
    order = get_object_or_404(Order, pk=pk, customer=request.user)
    signal(f"cancel:{order.pk}", idempotency_key="cancel")
    return _done(request, f"{order} will be cancelled, unless it is on its way.")


@button
@login_required
@transaction.atomic
def start_trial(request: HttpRequest) -> HttpResponse:
    form = TrialForm(request.POST, prefix="trial")
    if not form.is_valid():
        return home(request, trial_form=form)
    subscription, is_new = form.save_once(customer=request.user)
    if is_new:
        start(trial, TrialInput(subscription.pk, "15s"), run_id=f"trial-{subscription.pk}", subject=subscription)
    return _done(request, "Your trial has begun. It lasts 15 seconds.")


@button
@login_required
def pay(request: HttpRequest, pk: int) -> HttpResponse:
    subscription = get_object_or_404(Subscription, pk=pk, customer=request.user)
    signal(f"paid:{subscription.pk}", {"plan": "monthly"}, idempotency_key="first-payment")
    return _done(request, "Thank you. The payment counts when the trial ends.")


@button
@login_required
def add_points(request: HttpRequest) -> HttpResponse:
    award(request.user.pk, 10)
    return _done(request, "Ten points are on their way.")


@button
@login_required
@transaction.atomic
def claim_expense(request: HttpRequest) -> HttpResponse:
    form = ExpenseForm(request.POST, prefix="expense")
    if not form.is_valid():
        return home(request, expense_form=form)
    expense, is_new = form.save_once(employee=request.user)
    if is_new:
        start(expense_claim, expense.pk, run_id=f"expense-{expense.pk}", subject=expense)
    return _done(request, "Your claim has gone for approval.")


@button
@login_required
def withdraw_expense(request: HttpRequest, pk: int) -> HttpResponse:
    expense = get_object_or_404(Expense, pk=pk, employee=request.user)
    if withdraw_claim(expense) or expense.status == "withdrawn":
        return _done(request, "The claim is withdrawn.")
    return _done(request, "It is too late to withdraw the claim.")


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


@button
@permission_required("shop.change_tenant")
def start_import(request: HttpRequest, pk: int, key: UUID) -> HttpResponse:
    tenant = get_object_or_404(Tenant, pk=pk)
    # The key was made with the page, so a second click names the same run.
    start(import_contacts, tenant.pk, run_id=f"import-{tenant.pk}-{key.hex}", subject=tenant)
    return redirect("imports")


def _done(request: HttpRequest, message: str) -> HttpResponse:
    waiting = messages.get_messages(request)
    # After a double click, the first click's message has not been shown yet.
    if message not in map(str, waiting):
        messages.info(request, message)
    waiting.used = False
    return redirect("home")
