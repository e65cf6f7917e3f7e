"""The demo pays and charges what was agreed, once, whatever people click and whichever service is down."""

import json
import re
import threading
from decimal import Decimal
from smtplib import SMTPRecipientsRefused
from unittest.mock import Mock
from uuid import uuid4

import pytest
from django.contrib.auth.models import Group
from django.core import mail
from django.core.exceptions import PermissionDenied
from django.db.models import F, ProtectedError

from django_durable import ApprovalClosedError, cancel, decide, get_run, rewind, step, tick, withdraw
from django_durable.definition.steps import options_of
from django_durable.models import Approval, Run, Webhook
from testproject.provider.workflows import call_back, create_payout, signed_headers
from testproject.shop.models import Expense, Order, Subscription, Team
from testproject.shop.workflows import expenses
from tests.demo.helpers import order, outcome
from tests.helpers.processes import eventually
from tests.helpers.races import overlap


class Office:
    """An employee at the shop, their manager, and the provider's callbacks."""

    def __init__(self, client, staff):
        self.client, self.employee = client, staff("employee", is_staff=False)
        self.manager = staff("manager", email="manager@example.com")
        self.team = Team.objects.create(name="Support", manager=self.manager)
        client.force_login(self.employee)
        self.staff = staff

    def appoint_board(self):
        board = [self.staff(f"director{n}", is_staff=False, email=f"{n}@example.com") for n in range(3)]
        Group.objects.create(name="board").user_set.set(board)
        return board

    def claim(self, amount="10", **more):
        fields = {"team": self.team.pk, "purpose": "Train", "amount": amount, **more}
        page = self.client.post("/expenses/", {f"expense-{name}": value for name, value in fields.items()}, follow=True)
        self.expense = Expense.objects.latest("pk")
        self.run_id = f"expense-{self.expense.pk}"
        return page.text

    def decide(self, approved=True, user=None, **more):
        approval = Approval.objects.filter(run=self.run_id).order_by(F("decided_at").asc(nulls_first=True))[0]
        decide(approval.pk, user or self.manager, approved=approved, data={"cost_centre": "CC-104"}, **more)

    def withdraw(self):
        return self.client.post(f"/expenses/{self.expense.pk}/withdraw/", follow=True).text

    def confirm(self, status="paid", amount="10.00"):
        body, hook = json.dumps({"status": status, "amount": amount}), Webhook.objects.get()
        assert (
            self.client.post(hook.url, body, "application/json", headers=signed_headers("id", body)).status_code == 202
        )

    @property
    def status(self):
        tick()
        return Expense.objects.get(pk=self.expense.pk).state


@pytest.fixture
def office(db, client, staff):
    return Office(client, staff)


@pytest.fixture
def kit(durable):
    """The provider calls back only when a test does so for it."""
    durable.stub(call_back, returns=202)
    return durable


@pytest.fixture
def filed(kit, office):
    office.claim()
    kit.drain()
    return office


def payouts():
    return [each.input["amount"] for each in Run.objects.filter(workflow="provider_payout")]


def impatient(monkeypatch, original, **options):
    """The same step, with a timeout that a test can wait for."""
    assert options_of(original).timeout == 30
    shorter = step(timeout="1s", retry_on=options_of(original).retry_on, **options)
    monkeypatch.setattr(expenses, original.__name__, shorter(original.__wrapped__))


@pytest.fixture
def hang():
    """A call that does not return while the test lasts."""
    over = threading.Event()
    yield Mock(side_effect=lambda *args, **kwargs: over.wait())
    over.set()


def test_a_claim_that_was_withdrawn_with_no_worker_up_cannot_be_approved(filed):
    assert all("The claim is withdrawn" in filed.withdraw() for _ in range(2))
    with pytest.raises(ApprovalClosedError, match="withdrawn"):
        filed.decide()
    assert (filed.status, get_run(filed.run_id).result, payouts()) == ("withdrawn", "withdrawn", [])


def test_a_claim_that_is_withdrawn_before_any_worker_saw_it_asks_nobody(kit, office):
    office.claim(), office.withdraw()
    assert (office.status, Approval.objects.count(), mail.outbox) == ("withdrawn", 0, [])


@pytest.mark.parametrize("first", ["approval", "withdrawal"])
def test_of_an_approval_and_a_withdrawal_at_once_the_first_stands(transactional_db, office, first):
    office.claim(), tick()

    def withdraws():
        return expenses.withdraw_claim(office.expense)

    if first == "approval":
        assert overlap(office.decide, withdraws)[1] is False
        assert (office.status, payouts()) == ("approved", ["10.00"])
    else:
        assert type(overlap(withdraws, office.decide)[1]) is ApprovalClosedError
        assert (office.status, payouts()) == ("withdrawn", [])


def test_what_was_approved_is_what_is_paid(filed, admin_client):
    edited = {"employee": filed.employee.pk, "team": filed.team.pk, "purpose": "Train", "amount": "9000"}
    address = f"/admin/shop/expense/{filed.expense.pk}/change/"
    inline = dict(re.findall(r'name="([^"]*_FORMS)" value="(\d+)"', admin_client.get(address).text))
    assert admin_client.post(address, {**edited, **inline}).status_code == 302
    assert Expense.objects.get().amount == 10
    Expense.objects.update(amount=9000)
    filed.decide()
    assert (filed.status, payouts()) == ("approved", ["10.00"])
    assert admin_client.post(f"/admin/shop/expense/{filed.expense.pk}/delete/", {"post": "yes"}).status_code == 403


@pytest.mark.parametrize("approved_first", [False, True])
def test_deleting_a_claim_cancels_its_run(filed, admin_client, approved_first):
    if approved_first:
        filed.decide()
    admin_client.post(f"/admin/shop/expense/{filed.expense.pk}/delete/", {"post": "yes"})
    with pytest.raises(ApprovalClosedError):
        filed.decide()
    assert (get_run(filed.run_id).wait().status, Expense.objects.count(), payouts()) == ("cancelled", 0, [])


@pytest.mark.parametrize("is_superuser", [False, True])
def test_someone_else_decides_a_managers_own_claim(kit, office, admin_user, is_superuser):
    office.manager.is_superuser = is_superuser
    office.manager.save()
    office.client.force_login(office.manager)
    office.claim(), kit.drain()
    with pytest.raises(PermissionDenied):
        office.decide()
    office.decide(user=admin_user)
    assert (office.status, mail.outbox[0].to) == ("approved", [admin_user.email])


def test_a_manager_who_is_not_staff_is_sent_to_the_site(kit, office):
    office.manager.is_staff = False
    office.manager.save()
    office.claim(), kit.drain()
    assert Approval.objects.get().site_url in mail.outbox[0].body


def test_a_rewound_claim_is_paid_once(filed, kit):
    filed.decide(), kit.drain()
    rewind(filed.run_id, "settle")
    assert (filed.status, Webhook.objects.count(), payouts()) == ("approved", 2, ["10.00"])


def test_a_mail_server_that_refuses_closes_nothing_and_is_tried_the_next_day(kit, office, monkeypatch):
    with monkeypatch.context() as outage:
        outage.setattr(expenses, "send_mail", refuses := Mock(side_effect=SMTPRecipientsRefused({})))
        office.claim(), kit.advance("1h")
    assert (refuses.call_count, Approval.objects.open_for(office.manager).count()) == (6, 1)
    kit.advance("1d")
    assert [each.subject.split(":")[0] for each in mail.outbox] == ["Please decide"]
    office.decide(), kit.drain(), office.confirm()
    assert office.status == "paid"


def test_a_mail_server_that_hangs_does_not_hold_up_the_payout(transactional_db, office, monkeypatch, hang):
    monkeypatch.setattr(expenses, "send_mail", hang)
    impatient(monkeypatch, expenses.email_approvers, retries=1, backoff="1h")
    office.claim(), tick()
    assert "timeout" in get_run(office.run_id).checkpoints.get(name="email_approvers").error["message"]
    office.decide()
    assert (office.status, payouts()) == ("approved", ["10.00"])


def test_a_payout_that_is_refused_is_not_tried_again(kit, office, monkeypatch):
    monkeypatch.setattr(expenses, "create_payout", provider := Mock(wraps=create_payout))
    board = office.appoint_board()
    office.claim("100000.01"), kit.drain(), office.decide(user=board[0]), office.decide(user=board[1])
    kit.advance("1h")
    assert (office.status, provider.call_count, payouts()) == ("payout refused", 1, [])


def test_a_provider_whose_answers_are_lost_pays_once_and_its_callback_counts(filed, kit, monkeypatch):
    def pays_and_is_cut_off(*args, **kwargs):
        create_payout(*args, **kwargs)
        raise ConnectionResetError

    monkeypatch.setattr(expenses, "create_payout", provider := Mock(side_effect=pays_and_is_cut_off))
    filed.decide(), kit.advance("1h")
    assert (filed.status, provider.call_count, payouts()) == ("approved", 6, ["10.00"])
    filed.confirm()
    assert filed.status == "paid"


def test_a_provider_that_hangs_is_asked_again_with_one_key_and_may_still_confirm(
    transactional_db, office, monkeypatch, hang
):
    monkeypatch.setattr(expenses, "create_payout", hang)
    impatient(monkeypatch, expenses.request_payout, retries=1, backoff="1ms")
    office.claim(), tick(), office.decide()
    eventually(lambda: office.status and get_run(office.run_id).checkpoints.filter(kind="callback").exists())
    eventually(lambda: hang.call_count == 2)
    assert (office.status, hang.call_args_list[0]) == ("approved", hang.call_args_list[1])
    office.confirm()
    assert office.status == "paid"


def test_a_payout_that_is_not_confirmed_in_a_week_is_reported_and_still_awaited(filed, kit, caplog):
    filed.decide(), kit.advance("7d")
    assert filed.status == "unconfirmed" and "has not confirmed the payout" in caplog.text
    filed.confirm()
    assert (filed.status, payouts()) == ("paid", ["10.00"])


@pytest.mark.parametrize(
    ("receipt", "status"),
    [({"status": "failed"}, "payout failed"), ({"status": "held"}, "unconfirmed"), ({"amount": "9"}, "unconfirmed")],
)
def test_only_a_receipt_for_the_whole_amount_makes_it_paid(filed, kit, receipt, status):
    filed.decide(), kit.drain(), filed.confirm(**receipt)
    assert filed.status == status


def test_the_comment_on_a_rejection_is_shown_as_text_and_claims_are_paged(filed):
    filed.decide(False, comment="<b>No receipt</b>")
    assert filed.status == "rejected"
    Expense.objects.bulk_create(Expense(employee=filed.employee, team=filed.team, amount=1) for _ in range(58))
    pages = [filed.client.get("/", {"expenses": number}) for number in (1, 2, 3)]
    assert [len(each.context["expenses"]) for each in pages] == [20, 20, 19] and "?expenses=2" in pages[0].text
    assert "&lt;b&gt;No receipt&lt;/b&gt;" in pages[2].text
    assert filed.client.get("/", {"expenses": "x"}).status_code == 200


@pytest.mark.parametrize(
    ("address", "prefix", "model"),
    [("/orders/", "", Order), ("/expenses/", "expense-", Expense), ("/trial/", "trial-", Subscription)],
)
def test_a_double_click_counts_once_and_a_fresh_form_again(kit, office, address, prefix, model):
    fields = {"item": "Lamp", "purpose": "Train", "amount": "10", "team": office.team.pk}
    for count in (1, 2):
        fields["key"] = re.search(f'name="{prefix}key" value="([^"]+)"', office.client.get("/").text)[1]
        sent = {prefix + name: value for name, value in fields.items()}
        office.client.post(address, sent)
        assert len(office.client.post(address, sent, follow=True).context["messages"]) == 1
        assert model.objects.count() == Run.objects.count() == count


def test_an_order_that_is_approved_cannot_be_rejected_in_a_second_tab(kit, admin_client):
    placed = order(admin_client)
    address = f"/orders/{placed.pk}/approve/"
    assert "does not need approval now" in admin_client.post(address, follow=True).text
    kit.advance("5s")
    admin_client.post(address, follow=True)
    for _ in ("before the worker has seen it", "after"):
        assert "already approved by admin" in admin_client.post(address, {"reject": 1}, follow=True).text
        kit.drain()
    assert outcome(placed) == ("approved", [10])


def test_the_money_follows_each_decision_after_a_rewind(kit, admin_client):
    placed = order(admin_client)
    kit.advance("5s")
    for form, expected in [
        ({}, ("approved", [10])),
        ({"reject": 1}, ("rejected", [10, -10])),
        ({}, ("approved", [10, -10, 10])),
    ]:
        admin_client.post(f"/orders/{placed.pk}/approve/", form)
        kit.drain()
        assert outcome(placed) == expected
        run = get_run(f"order-{placed.pk}")
        rewind(run.id, run.checkpoints.get(kind="decision").position)
        kit.drain()


def test_an_order_whose_run_is_cancelled_is_refunded(kit, admin_client):
    placed = order(admin_client)
    kit.advance("5s"), cancel(f"order-{placed.pk}"), kit.drain()
    assert outcome(placed) == ("refunded", [10, -10])


def test_a_large_claim_needs_two_directors(kit, office):
    board = office.appoint_board()
    office.claim("1000.01"), kit.drain()
    assert len(mail.outbox[0].to) == 3 and not Approval.objects.open_for(office.manager)
    office.decide(user=board[0])
    assert office.status == "submitted"
    office.decide(user=board[2])
    assert (office.status, payouts()) == ("approved", ["1000.01"])


def test_a_claim_that_is_sent_again_is_never_dropped_with_a_success_message(kit, office):
    key = uuid4()
    office.claim(key=key), office.withdraw()
    assert "has gone for approval" in office.claim(key=key)
    assert "has gone for approval" in office.claim("11", key=key)
    kit.drain()
    assert Approval.objects.open().count() == 2
    office.decide(False), kit.drain()
    page = office.claim("11", key=key)
    assert "Its status is “rejected”" in page and "has gone for approval" not in page


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_claim_whose_run_is_cancelled_says_so(kit, office, admin_client, has_begun):
    office.claim()
    if has_begun:
        kit.drain()
    cancel(office.run_id)
    assert "<td>cancelled</td>" in office.client.get("/").text
    assert ">cancelled<" in admin_client.get("/admin/shop/expense/").text


def test_a_claim_whose_approval_an_operator_withdraws_says_so(filed):
    withdraw(Approval.objects.get().pk)
    assert filed.status == "withdrawn"


def test_a_rejected_claim_can_be_rewound_and_approved(filed, kit):
    filed.decide(False), kit.drain(), rewind(filed.run_id, 1), kit.drain(), filed.decide()
    assert (filed.status, payouts()) == ("approved", ["10.00"])


def test_what_is_added_in_the_admin_gets_its_run(kit, office, admin_client):
    fields = {"team": office.team.pk, "purpose": "Train", "item": "Lamp", "amount": "10"}
    for name in ("expense", "order", "subscription"):
        admin_client.post(
            f"/admin/shop/{name}/add/", {**fields, "employee": office.employee.pk, "customer": office.employee.pk}
        )
    kit.drain()
    assert Run.objects.for_subject(office.employee).count() == 3
    assert Approval.objects.open_for(office.manager).count() == 1


def test_an_order_is_charged_once_if_rewound_and_refunded_what_was_charged(kit, admin_client):
    placed = order(admin_client)
    kit.drain(), rewind(f"order-{placed.pk}", 1)
    Order.objects.update(amount=Decimal(9000))
    kit.advance("4d")
    assert outcome(placed) == ("not decided", [10, -10])
    with pytest.raises(ProtectedError):
        placed.delete()


def test_whoever_must_log_in_to_order_comes_back_to_the_shop(office):
    office.client.logout()
    login = office.client.post("/orders/", {"item": "Lamp", "amount": "10"}).url
    back = office.client.post(login, {"username": "employee", "password": "employee"}, follow=True)
    assert (back.redirect_chain[-1][0], Order.objects.count()) == ("/", 0) and "Nothing was sent" in back.text
