"""Updates, which are validated messages to one run, and events, which are values that a run publishes."""
