"""Hides secrets, such as webhook URLs, in displayed text.

Workflows pass secrets around, so any value or error may contain one.
"""

from collections.abc import Callable

from django_durable import hooks
from django_durable.presentation.hooks import PageHooks


def masked(text: str) -> str:
    """Return the text with its secrets hidden."""
    return masker(text)(text)


def masker(text: str) -> Callable[[str], str]:
    """Return a function that hides the secrets in any part of `text`. The secrets are looked up only once."""
    maskers = [each.masker(text) for each in hooks.of(PageHooks)]

    def mask(part: str) -> str:
        for each in filter(None, maskers):
            part = each(part)
        return part

    return mask
