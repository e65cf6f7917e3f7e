"""Django signals, each with `sender=Run`."""

from django.dispatch import Signal

__all__ = ["run_blocked", "run_ended", "workflow_missing"]

# For alerts and metrics. Each is sent after the commit, with `run`.
run_ended = Signal()
run_blocked = Signal()
# With `name`, once in a process that looks for work and finds runs that it has no code for. A receiver may import it.
workflow_missing = Signal()
