"""A project whose users have a UUID, log in by e-mail and have no groups, and whose admin site is its own."""
