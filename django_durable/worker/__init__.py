"""The three ways in which passes are run: by a worker (start at `main.py`), by `tick()`, and on a cluster."""
