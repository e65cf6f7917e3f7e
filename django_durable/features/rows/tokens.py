"""The tokens on which saves of watched rows are reported."""

from django_durable.names import ENGINE_PREFIX

ROW_PREFIX = f"{ENGINE_PREFIX}row:"
# No run waits on this one. It tells the router of a saved row.
SAVED_PREFIX = f"{ENGINE_PREFIX}saved:"
