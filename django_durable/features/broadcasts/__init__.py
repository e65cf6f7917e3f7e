"""Broadcasts: one message for every run that has subscribed to a topic."""
