"""The base of the HTTP routes: JSON in, JSON out."""
