"""Each workload is a function from a system to the figures of one trial."""
