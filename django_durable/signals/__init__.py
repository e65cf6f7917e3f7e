"""Signals: who waits on a token, the buffer, and the router that brings the two together."""
