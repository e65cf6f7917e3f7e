"""The base classes of the admin's pages and actions."""
