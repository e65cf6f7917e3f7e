"""What a workflow's source says: which code is workflow code, whether it has changed, and what it must not call."""
