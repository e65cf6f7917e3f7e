"""The tokens on which children report to their parents."""

from django_durable.names import ENGINE_PREFIX

CHILD_PREFIX = f"{ENGINE_PREFIX}child:"
MAP_PREFIX = f"{ENGINE_PREFIX}map:"

# The prefix of the `parent_token` of a child whose start a repair removed from the history. Nothing waits on such a
# token, and no repair resumes the child.
DISOWNED_PREFIX = f"{ENGINE_PREFIX}disowned:"
# No run waits on these. Each is followed by a map's token, and reminds of children that are still to be cancelled.
CANCEL_PREFIX = f"{ENGINE_PREFIX}cancel:"
