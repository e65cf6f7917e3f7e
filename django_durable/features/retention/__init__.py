"""Deleting runs: `prune` by age, and `forget()` by subject."""
