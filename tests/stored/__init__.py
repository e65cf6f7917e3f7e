"""Rows that released versions wrote. Never change a .json file here, or the workflows that made it."""
