"""The tokens on which updates reach their runs."""

from django_durable.names import ENGINE_PREFIX, digest

UPDATE_PREFIX = f"{ENGINE_PREFIX}update:"


def update_token(run_id: str, name: str) -> str:
    # Not derived from the generation: a buffered update outlives continue_as_new.
    return UPDATE_PREFIX + digest(run_id, name)
