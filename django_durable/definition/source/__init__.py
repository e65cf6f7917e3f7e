"""Analyzes a workflow's source: which code is workflow code, whether it has changed, and its unsafe calls."""
