"""Repairs: retrying, rewinding and dismissing runs, one at a time or in bulk. Start at `plans.py`."""
