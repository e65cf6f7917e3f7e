"""What several test modules share. No test module imports another."""

import pytest

pytest.register_assert_rewrite("tests.helpers.processes", "tests.helpers.races", "tests.helpers.stored_runs")
