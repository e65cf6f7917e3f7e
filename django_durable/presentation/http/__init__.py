"""Shared code for the HTTP routes, which take and return JSON."""
