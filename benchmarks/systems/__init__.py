"""One adapter for each system under test. Worker processes import this package, so it stays empty."""
