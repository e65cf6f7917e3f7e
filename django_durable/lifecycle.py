"""Django signals for alerts and metrics. Each is sent after the commit, with `sender=Run` and `run`."""

from django.dispatch import Signal

__all__ = ["run_blocked", "run_ended"]

run_ended = Signal()
run_blocked = Signal()
