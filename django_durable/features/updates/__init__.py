"""Talking to one run: updates go in, and events come out."""
