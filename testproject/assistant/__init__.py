"""The shop's assistant: a pydantic-ai agent on a scripted model, which needs no key."""
