"""The smallest Django project that can host the benchmarked workflows."""
