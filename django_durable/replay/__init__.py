"""One pass of one run. Start at `execution.py`."""
