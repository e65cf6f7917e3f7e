"""Durable pydantic-ai agents. It needs the `pydantic-ai` extra."""

from importlib.util import find_spec

from django_durable import ConfigError

if not find_spec("pydantic_ai"):
    raise ConfigError("Durable agents need pydantic-ai. Install this package's `pydantic-ai` extra.")

from django_durable.contrib.pydantic_ai.capability import Durability

__all__ = ["Durability"]
