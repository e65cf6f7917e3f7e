"""Breaks the engine on purpose, in this process, to show that the checker notices."""

import json
import os

# What each must make the checker complain of: a kind from each of these sets.
EXPECTED = {
    "fence": [{"record", "rerun", "atomic"}],
    "routing": [{"unfinished"}],
    "limits": [{"concurrency", "rate"}, {"overlap"}],
    # The standby is made asynchronous, so that a failover loses commits. The engine is left as it is.
    "replication": [{"lost action"}, {"lost checkpoint"}],
}
RUNS = {"fence": 400, "routing": 100, "limits": 200, "replication": 400}


def apply() -> None:
    from django_durable.features.limits import admission
    from django_durable.runs import run_sql
    from django_durable.signals import signal_sql

    if os.environ.get("CHAOS_SABOTAGE") == "fence":
        fences = {
            "run.lease = given.lease": [run_sql.record.statement],
            "lease = %(lease)s": [run_sql.lock, run_sql.holds],
        }
        for fence, statements in fences.items():
            for statement in statements:
                assert all(fence in text for text in statement.text.values())
                statement.text = {vendor: text.replace(fence, "true") for vendor, text in statement.text.items()}
    elif os.environ.get("CHAOS_SABOTAGE") == "routing":
        signal_sql.wake = lambda run_ids: [[each] for each in json.loads(run_ids)]
    elif os.environ.get("CHAOS_SABOTAGE") == "limits":
        admission._free_capacity = lambda terms, held, counted: 100
