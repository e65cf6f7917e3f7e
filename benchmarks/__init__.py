"""Measures this project beside Absurd and DBOS. docs/benchmarks.md describes the method."""
