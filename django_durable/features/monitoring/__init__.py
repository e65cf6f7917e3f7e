"""Monitoring: `stats()`, the admin's Overview and `durable check`."""
