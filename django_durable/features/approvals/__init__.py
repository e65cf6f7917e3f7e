"""Approvals: a run asks people for a decision, and waits for it."""
