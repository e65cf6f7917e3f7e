"""The pytest fixture. pytest finds it through the package's entry point."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from django_durable.testing.harness import Harness


@pytest.fixture
def durable(db: None) -> Iterator["Harness"]:
    """Run workflows inside the test's transaction, on a clock that only `durable.advance()` moves."""
    from django_durable.testing.harness import Harness

    with Harness() as harness:
        yield harness
