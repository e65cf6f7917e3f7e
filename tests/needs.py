"""For test files about an extra that not every environment has."""

from importlib.util import find_spec

import pytest


def extra(module):
    """Skip the file, unless this environment is one with the linters, which must have every extra."""
    if not find_spec(module) and not find_spec("mypy"):
        pytest.skip(f"{module} is not installed in this environment", allow_module_level=True)
