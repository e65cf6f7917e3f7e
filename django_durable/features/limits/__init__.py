"""Limits on how many runs or steps are under way at once, and on how many start in a period."""
