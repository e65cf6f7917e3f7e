"""The test project's routes, and a page that shows a run as a site's would."""

from django.http import HttpResponse
from django.template import engines
from django.urls import path

from django_durable import get_run
from testproject import urls

PAGE = """<!doctype html><title>Run</title><link rel="icon" href="/static/django_durable/live.css">
<meta name="viewport" content="width=device-width">{% load durable %}{% durable_live run %}"""


def page(request, run_id):
    return HttpResponse(engines["django"].from_string(PAGE).render({"run": get_run(run_id)}))


urlpatterns = [path("watch/<run_id>/", page), *urls.urlpatterns]
