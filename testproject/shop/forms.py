from django import forms

from testproject.shop.models import Expense, Order


class OrderForm(forms.ModelForm):
    class Meta:
        model = Order
        fields = ["item", "amount", "express"]


class ExpenseForm(forms.ModelForm):
    class Meta:
        model = Expense
        fields = ["team", "purpose", "amount"]


class BookingForm(forms.Form):
    """What a manager fills in to approve an expense."""

    cost_centre = forms.RegexField(r"^CC-[0-9]{3}$", help_text="Such as CC-104.")
