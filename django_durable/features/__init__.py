"""One package for each feature. `installed_features.py` lists those that join the kernel through hooks."""
