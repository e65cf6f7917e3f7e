"""Several calls at once in one run: `ctx.parallel()`, `ctx.race()` and async workflows."""
