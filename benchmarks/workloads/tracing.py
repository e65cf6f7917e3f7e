"""What the tracing middleware costs a worker."""

import os
from unittest.mock import patch

from benchmarks.results import Figures
from benchmarks.systems.durable import Durable
from benchmarks.workloads import throughput

TRACED = "benchmarks.project.tracing_settings"


def tracing(system: Durable) -> Figures:
    def runs_per_second(settings_module: str) -> float:
        system.empty()
        # This process has read its settings, so only the worker gets these.
        with patch.dict(os.environ, DJANGO_SETTINGS_MODULE=settings_module):
            return throughput.drain(system)["runs_per_s"]

    # In this order, a machine that is getting faster or slower favours neither.
    plain = system.settings_module
    first, second, third, fourth = map(runs_per_second, (plain, TRACED, TRACED, plain))
    return {"runs_per_s": (second + third) / 2, "untraced_runs_per_s": (first + fourth) / 2}
