from django.contrib import admin

from django_durable.admin import RunInline
from testproject.shop.models import Contact, Expense, Order, Subscription, Team, Tenant


@admin.register(Order, Subscription, Expense)
class SubjectAdmin(admin.ModelAdmin):
    list_display = ["__str__", "status"]
    readonly_fields = ["status"]
    inlines = [RunInline]


@admin.register(Contact)
class ContactAdmin(admin.ModelAdmin):
    list_display = ["email", "tenant"]
    search_fields = ["email"]


admin.site.register([Team, Tenant])
