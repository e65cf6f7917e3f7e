"""The three ways in which passes are run: by a worker, by `tick()`, and on a django-q2 cluster."""
