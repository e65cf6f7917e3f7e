"""Found by django_durable, as a `workflows.py` would be."""

from testproject.shop.workflows import expenses, loyalty, orders, reports, trials  # noqa: F401
