"""A seeded campaign of faults against real processes, and a checker that judges it from the data alone."""
