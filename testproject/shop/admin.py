from django.contrib import admin

from django_durable.admin import RunInline
from testproject.shop.models import Expense, Order, Subscription, Team


@admin.register(Order, Subscription, Expense)
class SubjectAdmin(admin.ModelAdmin):
    list_display = ["__str__", "status"]
    readonly_fields = ["status"]
    inlines = [RunInline]


admin.site.register(Team)
