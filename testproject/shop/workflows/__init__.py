"""Found by django_durable, as a `workflows.py` would be."""

from testproject.shop.workflows import expenses, imports, loyalty, orders, reports, trials  # noqa: F401
