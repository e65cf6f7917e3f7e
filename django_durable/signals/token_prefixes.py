"""How a feature says what is special about the signals on its own tokens."""

from collections.abc import Collection, Iterable, Mapping

from django.db.models import Q

from django_durable import hooks


class TokenPrefix:
    """The rules and the wording for the tokens that begin with one of `prefixes`. Each begins with "durable:"."""

    prefixes: tuple[str, ...]
    # These signals are users' messages to a run. They survive continue_as_new, and an operator may delete them.
    is_users_message = False
    # Its payloads hold what the admin must not show, such as the project's own rows.
    is_private = False
    # Each token has one wait, so a signal that finds no waiter is deleted.
    needs_waiter = False
    # Only one signal is ever sent on a token. A rewind delivers it again even with `redeliver=False`.
    is_sent_once = False
    # No run waits on these tokens. The router gives their signals to `relay`.
    is_relayed = False
    # A token's buffer may be incomplete until `fill` is called, so only the run itself can end a wait on it.
    is_filled_on_demand = False
    # `on_take` has work to do, so a wait cannot take such a signal in a commit that it shares with other runs.
    acts_on_take = False

    def relay(self, signals: Mapping[int, str]) -> bool:
        """Turn signals, given as tokens by id, into signals for runs. Return whether there is more to route."""
        raise NotImplementedError

    def fill(self, tokens: Collection[str]) -> None:
        """Buffer all that has been sent for these tokens. The caller holds the row of the run that waits on them."""

    def on_take(self, token: str, payload: str) -> None:
        """A run has taken a signal from the buffer."""

    def may_redeliver(self, token: str) -> bool:
        """Return whether a rewind may deliver the token's consumed signal again."""
        return True

    def titles(self, tokens: Collection[str]) -> Mapping[str, str]:
        """Look up, for many tokens at once, what `describe` is given as their titles."""
        return {}

    def describe(self, token: str, name: str, title: str | None) -> str:
        """Return the words that follow "Waits for". `name` is that of the wait's checkpoint."""
        return name


def of_token(token: str) -> TokenPrefix | None:
    """Return the rules for a feature's token, or None for an ordinary token."""
    for each in hooks.of(TokenPrefix):
        if token.startswith(each.prefixes):
            return each
    return None


def filled_on_demand(tokens: Collection[str]) -> dict[TokenPrefix, list[str]]:
    """Return those of the tokens that are filled on demand, by their rules."""
    found = {}
    for each in hooks.of(TokenPrefix):
        if each.is_filled_on_demand:
            own = [token for token in tokens if token.startswith(each.prefixes)]
            if own:
                found[each] = own
    return found


def users_messages() -> Q:
    """Return the condition on `token` that matches users' messages to a run."""
    return _any_of(each for each in hooks.of(TokenPrefix) if each.is_users_message)


def private() -> Q:
    """Return the condition on `token` that matches the signals which the admin does not list."""
    return _any_of(each for each in hooks.of(TokenPrefix) if each.is_private)


def _any_of(rules: Iterable[TokenPrefix]) -> Q:
    condition = Q(token__in=[])
    for each in rules:
        for prefix in each.prefixes:
            condition |= Q(token__startswith=prefix)
    return condition
