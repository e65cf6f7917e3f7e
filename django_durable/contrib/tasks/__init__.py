"""A backend for `django.tasks`. Each task is a workflow of its own, and each enqueue a run."""

import django

if django.VERSION < (6,):
    raise ImportError(
        f"DurableBackend needs django.tasks, which came with Django 6.0, and this is Django {django.get_version()}. "
        "Upgrade Django, or write the job as a @workflow with one step."
    )

from django_durable.contrib.tasks.backend import DurableBackend

__all__ = ["DurableBackend"]
