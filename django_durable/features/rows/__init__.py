"""`ctx.wait_until()`: a run waits for one of the project's rows to match a condition."""
