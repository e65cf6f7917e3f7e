"""The signals that a rewind gives to a run again."""

from collections.abc import Collection, Mapping


class RedeliveredSignals:
    """The redelivered signals of one run. A wait takes these before any in the buffer. This base class has none."""

    def __bool__(self) -> bool:
        return False

    def has_any(self, tokens: Collection[str]) -> bool:
        """Return whether there is a signal on one of the tokens."""
        return False

    def first_among(self, positions: Mapping[str, int]) -> int | None:
        """Return the position of the wait that gets the next signal. `positions` has the wait on each token."""
        return None

    def take(self, tokens: Collection[str]) -> tuple[str, str]:
        """Consume the first signal on one of the tokens, and return its token and its payload."""
        raise NotImplementedError
