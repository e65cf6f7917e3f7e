"""The tokens on which children report to their parents."""

from django_durable.names import ENGINE_PREFIX

CHILD_PREFIX = f"{ENGINE_PREFIX}child:"
MAP_PREFIX = f"{ENGINE_PREFIX}map:"

# The `parent_token` of a child whose start was set aside. Nothing waits on it, and no repair resumes that child.
DISOWNED_PREFIX = f"{ENGINE_PREFIX}disowned:"
