"""The tokens on which saves of watched rows are reported."""

from django_durable.names import ENGINE_PREFIX

# Each `wait_until` has a token with this prefix. A signal on it makes the run read the row again.
ROW_PREFIX = f"{ENGINE_PREFIX}row:"
# No run waits on tokens with this prefix. They tell the router of a saved row.
SAVED_PREFIX = f"{ENGINE_PREFIX}saved:"
