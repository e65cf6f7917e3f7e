"""One pass of one run: replaying its history, and running its steps, timers and waits. Start at `execution.py`."""
