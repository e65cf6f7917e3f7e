"""The tokens of topics and of subscriptions."""

from django_durable import bounds
from django_durable.names import ENGINE_PREFIX, digest

SUBSCRIBER_PREFIX = f"{ENGINE_PREFIX}subscriber:"
# No run waits on tokens with these two prefixes. A topic token tells the router of a new broadcast, and a feed token
# reminds it that subscribers are behind.
TOPIC_PREFIX = f"{ENGINE_PREFIX}topic:"
FEED_PREFIX = f"{ENGINE_PREFIX}feed:"


def topic_token(prefix: str, topic: str, run_id: str = "") -> str:
    """Return a token for the topic. It ends in as much of the topic's name as fits, for people to read."""
    return f"{prefix}{digest(topic, run_id)}:{topic}"[: bounds.NAME_LENGTH]


def topic_in(token: str) -> str:
    """Return the topic's name from the end of a token. A long name may be cut short."""
    return token.split(":", 3)[-1]
