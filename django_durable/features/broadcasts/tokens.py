"""The tokens of topics and of subscriptions."""

from django_durable import bounds
from django_durable.names import ENGINE_PREFIX, digest

SUBSCRIBER_PREFIX = f"{ENGINE_PREFIX}subscriber:"
# No run waits on these two. They tell the router of a broadcast, and of subscribers that are behind.
TOPIC_PREFIX = f"{ENGINE_PREFIX}topic:"
FEED_PREFIX = f"{ENGINE_PREFIX}feed:"


def topic_token(prefix: str, topic: str, run_id: str = "") -> str:
    """It ends in as much of the topic as fits, for people to read."""
    return f"{prefix}{digest(topic, run_id)}:{topic}"[: bounds.NAME_LENGTH]


def topic_in(token: str) -> str:
    return token.split(":", 3)[-1]
