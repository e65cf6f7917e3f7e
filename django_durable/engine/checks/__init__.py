"""The checks that a replay gives each call the same arguments, and that no step changes them."""
