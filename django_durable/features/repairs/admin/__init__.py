"""Repairs in the admin."""
