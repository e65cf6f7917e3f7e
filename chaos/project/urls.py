from django.urls import include, path

from chaos.project.staged import provider

urlpatterns = [path("durable/", include("django_durable.urls")), path("provider/", provider)]
