"""The signed address at which a run can be watched."""

import time
from typing import NamedTuple

from django.core import signing

from django_durable import bounds
from django_durable.names import digest
from django_durable.runs.site_urls import path_to

_SALT = "django_durable.live"


def identity_of(first_generation: str, began: int) -> str:
    """Return a digest that tells a run from any other that has had the same id, without revealing the generation."""
    return digest("live", first_generation, str(began))


class LiveAddress(NamedTuple):
    """The contents of a live address's signed token."""

    run_id: str
    identity: str
    # In seconds since the epoch.
    expires_at: int

    @staticmethod
    def read(token: str) -> "LiveAddress | None":
        """Return the address in a token, or None if the token is forged or has expired."""
        try:
            address = LiveAddress(*signing.Signer(salt=_SALT).unsign_object(token))
        except signing.BadSignature:
            return None
        return address if address.seconds_left > 0 else None

    @property
    def seconds_left(self) -> float:
        return self.expires_at - time.time()


def path_for(run_id: str, identity: str) -> str:
    """Return a signed path at which the run can be watched for `bounds.LIVE_SECONDS`."""
    token = signing.Signer(salt=_SALT).sign_object([run_id, identity, int(time.time()) + bounds.LIVE_SECONDS])
    error = 'A live address needs our routes. Add path("durable/", include("django_durable.urls")) to your urls.py.'
    return path_to("django_durable:live", token, if_missing=error)
