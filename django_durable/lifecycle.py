"""The Django signals that the engine sends, each with `sender=Run`."""

from django.dispatch import Signal

__all__ = ["run_blocked", "run_ended", "workflow_missing"]

# For alerts and metrics. Each is sent after the commit, with `run`.
run_ended = Signal()
run_blocked = Signal()
# Sent with `name` when a process that looks for work finds runs of a workflow that it has no code for. It is sent once
# in each process. A receiver may import the workflow.
workflow_missing = Signal()
