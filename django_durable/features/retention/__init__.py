"""Deleting runs: `prune` and `keep=` by age, and `forget()` by subject."""
