"""`create_workflow()`: a workflow that is written as a chain of named entries."""
