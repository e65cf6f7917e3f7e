"""Child runs: `ctx.start_child()` and `ctx.map()`."""
