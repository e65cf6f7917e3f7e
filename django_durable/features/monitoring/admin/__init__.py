"""The admin's Overview."""
