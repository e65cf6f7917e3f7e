from django.contrib.admin import AdminSite
from django.urls import include, path

from django_durable.admin import register

office = AdminSite(name="office")
register(office)

urlpatterns = [path("office/", office.urls), path("durable/", include("django_durable.urls"))]
