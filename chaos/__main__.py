"""The command line: `python -m chaos --help`."""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from chaos import hosts, jumps, relayed
from chaos.campaign import staged
from chaos.checker import Checker
from chaos.network import NetworkUnavailable
from chaos.sabotage import EXPECTED, RUNS
from tools.postgres import PostgresUnavailable

STAGES = {"postgres": relayed.staged, "sqlite": staged, "clock": jumps.staged, "hosts": hosts.staged}
# They need root, and so are run only when named.
ON_HOSTS = ("hosts", "replication")


def trial(database: str, seed: int, runs: int, sabotage: str | None = None) -> bool:
    print(f"\n{database}: {runs} runs, seed {seed}{f', with the {sabotage} removed' if sabotage else ''}", flush=True)
    folder, began = Path(tempfile.mkdtemp(prefix="durable-chaos-")), time.monotonic()
    with STAGES[database](folder, seed, runs, sabotage) as campaign:
        campaign.run()
        checker = Checker(campaign.url, folder, seed, runs)
    violations = [*campaign.violations, *checker.violations()]
    kinds = Counter(kind for kind, _ in violations)
    figures = {"seconds": round(time.monotonic() - began), **campaign.counts, **dict(sorted(checker.figures.items()))}
    for name, count in {**({} if sabotage else figures), "violations": len(violations), **kinds}.items():
        print(f"  {count:>7,}  {name}")
    for kind, case in violations[: 3 if sabotage else 30]:
        print(f"  {kind}: {case}")
    passed = all(kinds.keys() & each for each in EXPECTED[sabotage]) if sabotage else not violations
    if passed:
        shutil.rmtree(folder)
    print(f"  {'Caught' if sabotage else 'Passed'}." if passed else f"  FAILED. The logs are in {folder}.", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser("python -m chaos", description="Run workflows through faults, then check them.")
    parser.add_argument("--runs", type=int, default=10_000, help="faults are in proportion (%(default)s)")
    parser.add_argument("--seed", type=int, default=1, help="for the plans and the order of faults (%(default)s)")
    trials = [*STAGES, *EXPECTED]
    usual = [each for each in trials if each not in ON_HOSTS]
    parser.add_argument("--only", nargs="+", choices=trials, default=usual, help="campaigns and sabotages to run")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be positive")
    # Unwind, so that the server and the processes are stopped.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        passed = [
            trial("hosts" if name in ON_HOSTS else "postgres", options.seed, RUNS[name], name)
            if name in EXPECTED
            else trial(name, options.seed, options.runs)
            for name in options.only
        ]
    except PostgresUnavailable as error:
        sys.exit(f"{error} `--only sqlite` needs no server.")
    except NetworkUnavailable as error:
        sys.exit(str(error))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
