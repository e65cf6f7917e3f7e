from django.contrib import admin
from django.http import HttpRequest

from django_durable.admin import RunInline
from testproject.shop.models import Contact, Expense, Order, Subscription, Team, Tenant


@admin.register(Subscription)
class SubjectAdmin(admin.ModelAdmin):
    list_display = ["__str__", "status"]
    readonly_fields = ["status"]
    inlines = [RunInline]


@admin.register(Order)
class OrderAdmin(SubjectAdmin):
    def get_readonly_fields(self, request: HttpRequest, obj: Order | None = None) -> list[str]:
        return ["amount", "status"] if obj else ["status"]


@admin.register(Expense)
class ExpenseAdmin(SubjectAdmin):
    def get_readonly_fields(self, request: HttpRequest, obj: Expense | None = None) -> list[str]:
        """The approver is asked about the claim as it was filed. To change it, withdraw it and file another."""
        return ["employee", "team", "purpose", "amount", "status", "comment"] if obj else ["status"]

    def has_delete_permission(self, request: HttpRequest, obj: Expense | None = None) -> bool:
        """Money that has left, or may have, keeps its record."""
        is_spent = obj is not None and obj.status in ("approved", "paid", "unconfirmed")
        return not is_spent and super().has_delete_permission(request, obj)


@admin.register(Contact)
class ContactAdmin(admin.ModelAdmin):
    list_display = ["email", "tenant"]
    search_fields = ["email"]


admin.site.register([Team, Tenant])
