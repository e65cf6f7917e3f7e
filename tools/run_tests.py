"""Run the suite on SQLite and then on PostgreSQL. Arguments go to pytest; DB=sqlite or DB=postgres picks one."""

import os
import subprocess
import sys

from tools.postgres import Cluster, PostgresUnavailable


def pytest(title: str, url: str) -> int:
    print(f"\n=== {title} ===", flush=True)
    arguments = sys.argv[1:] or ["-q", "-n", "3", "--dist", "worksteal"]
    environment = {**os.environ, "DATABASE_URL": url}
    return subprocess.run([sys.executable, "-m", "pytest", *arguments], env=environment).returncode


def on_postgres() -> int:
    if (url := os.environ.get("DATABASE_URL", "")).startswith("postgres"):
        return pytest("PostgreSQL at DATABASE_URL", url)
    try:
        # Nothing here outlasts the machine. The chaos campaign and the benchmarks keep their flushes.
        with Cluster(max_connections=300, fsync="off") as cluster:
            return pytest("PostgreSQL", cluster.url())
    except PostgresUnavailable as error:
        print(f"\nThe suite was NOT run on PostgreSQL: {error}")
        return 1 if os.environ.get("CI") or os.environ.get("DB") else 0


def main() -> int:
    only = os.environ.get("DB")
    if only not in (None, "", "sqlite", "postgres"):
        sys.exit(f"DB is {only!r}. Use DB=sqlite or DB=postgres, or leave it out for both.")
    sqlite = 0 if only == "postgres" else pytest("SQLite", "")
    postgres = 0 if only == "sqlite" else on_postgres()
    return sqlite or postgres


if __name__ == "__main__":
    sys.exit(main())
