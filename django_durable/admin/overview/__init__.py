"""The Overview, and what can be done from it to a group of failures."""
