"""What a workflow calls: `ctx` in `context.py`, and a file for each primitive behind it."""
