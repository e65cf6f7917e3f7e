"""The hardware and the versions that a set of figures belongs to."""

import os
import platform
import re
import sqlite3
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.databases import Postgres


def describe(postgres: Postgres) -> str:
    def show(setting: str) -> str:
        return postgres.query(f"SHOW {setting}")[0][0].split()[0]

    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.M)
    return (
        f"{len(os.sched_getaffinity(0))} cores ({model[1] if model else platform.machine()}) "
        f"and {psutil.virtual_memory().total / 2**30:.0f} GB, shared by client, worker and database. "
        f"PostgreSQL {show('server_version')} "
        f"(fsync {show('fsync')}, synchronous_commit {show('synchronous_commit')}), "
        f"SQLite {sqlite3.sqlite_version}, Python {platform.python_version()}, Django {version('django')}, "
        f"psycopg {version('psycopg')}, Absurd {version('absurd-sdk')}, DBOS {version('dbos')}."
    )
