"""For test files about an extra that not every environment has."""

from importlib.util import find_spec

import pytest


def expects(module):
    """Whether it is installed, or this environment is one with the linters, which must have every extra."""
    return bool(find_spec(module) or find_spec("mypy"))


def extra(module):
    """Skip the file where the extra is not expected."""
    if not expects(module):
        pytest.skip(f"{module} is not installed in this environment", allow_module_level=True)
