"""The tokens on which updates reach their runs."""

from django_durable.names import ENGINE_PREFIX, digest

UPDATE_PREFIX = f"{ENGINE_PREFIX}update:"


def update_token(run_id: str, name: str) -> str:
    """Return the token on which the run receives the updates of this name."""
    # The token does not depend on the run's generation, because a buffered update outlives continue_as_new.
    return UPDATE_PREFIX + digest(run_id, name)
