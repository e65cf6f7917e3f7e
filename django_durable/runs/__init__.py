"""Runs and their checkpoints: starting, claiming, ending and cancelling them. Nothing here runs users' workflows."""
