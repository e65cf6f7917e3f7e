"""Shared code for the features' admin pages, HTTP routes and management commands."""
