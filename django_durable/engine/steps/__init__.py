"""Steps: their attempts, retries and timeouts. Start at `calls.py`."""
