"""Streams: what steps emit while they run, and the live address at which it is read."""
