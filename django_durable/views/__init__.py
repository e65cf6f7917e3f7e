"""The HTTP routes: JSON in, JSON out."""
