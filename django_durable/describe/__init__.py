"""Runs in words and as JSON, for the admin, the command line and the HTTP routes."""
