"""Workflows for tests that use real processes: every module in `flows`."""

import pkgutil
from importlib import import_module

from testproject.shop.workflows.reports import sales_report
from tests.app import flows

for module in pkgutil.iter_modules(flows.__path__):
    import_module(f"{flows.__name__}.{module.name}")

# Or a test's worker would start the shop's report whenever the test happened to cross a ten-minute mark.
sales_report.cron = None
