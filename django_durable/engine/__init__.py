"""One pass of one run. Start at `execution.py`; `Context` lists the primitives."""
