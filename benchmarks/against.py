"""Measures the working tree against an earlier commit, in turns: `python -m benchmarks.against COMMIT`."""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.catalogue import WORKLOADS
from benchmarks.results import Figures, Results

ROOT = Path(__file__).resolve().parent.parent


def trial(checkout: Path, workload: str, scale: float, file: Path) -> Figures:
    """Run one trial with the checkout's own package, which comes first on the path of its processes."""
    system = WORKLOADS[workload].entrants[0].name
    options = ["--only", workload, "--systems", system, "--repeats=1", f"--scale={scale}", f"--save={file}"]
    done = subprocess.run([sys.executable, "-m", "benchmarks", *options], cwd=checkout, capture_output=True, text=True)
    if done.returncode:
        side = "the working tree" if checkout == ROOT else "the earlier commit"
        sys.exit(f"{workload} failed on {side}:\n{done.stderr}")
    return Results.load(file).of(workload, system)[0]


def replace_benchmarks(checkout: Path) -> None:
    """Give the checkout the working tree's benchmarks, so that both sides do the same work."""
    for name in ("benchmarks", "tools"):
        shutil.rmtree(checkout / name, ignore_errors=True)
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.against", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=["drain"], metavar="WORKLOAD")
    parser.add_argument("--repeats", type=int, default=5, help="trials on each side (%(default)s)")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--own-benchmarks", action="store_true", help="measure the commit with its own benchmarks")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="durable-earlier-") as folder:
        earlier = Path(folder)
        archive = subprocess.run(["git", "archive", options.commit], cwd=ROOT, check=True, stdout=subprocess.PIPE)
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=earlier, check=True)
        if not options.own_benchmarks:
            replace_benchmarks(earlier)
        for workload in options.only:
            values: dict[str, dict[Path, list[float]]] = defaultdict(lambda: defaultdict(list))
            for repeat in range(options.repeats):
                for checkout in (ROOT, earlier) if repeat % 2 else (earlier, ROOT):
                    for figure, value in trial(checkout, workload, options.scale, earlier / "trial.json").items():
                        values[figure][checkout].append(value)
            for figure, by_checkout in values.items():
                then, now = (statistics.median(by_checkout[each]) for each in (earlier, ROOT))
                ratio = f"{now / then:.2f}x" if then else "-"
                print(f"{workload} {figure}: {then:.4g} at {options.commit}, {now:.4g} now, {ratio}")


if __name__ == "__main__":
    main()
