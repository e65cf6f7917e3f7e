"""mypy and pyright, as a user runs them: with no plugin and none of this project's settings."""

import json
import re
import subprocess
import sys

import pytest

from tests.helpers import needs
from tests.helpers.processes import ROOT

needs.extra("pyright")

FILE = ROOT / "tests/typed/calls.py"


def run(*arguments):
    return subprocess.run([sys.executable, "-m", *arguments, FILE], cwd=ROOT, capture_output=True, text=True).stdout


def rejected_by_mypy():
    report = run("mypy", "--config-file=", "--follow-imports=silent", "--cache-dir=.mypy_cache/user")
    return {int(line) for line in re.findall(r":(\d+): error", report)}, report


def rejected_by_pyright():
    report = run("pyright", "--outputjson", "--pythonpath", sys.executable)
    errors = [each for each in json.loads(report)["generalDiagnostics"] if each["severity"] == "error"]
    return {each["range"]["start"]["line"] + 1 for each in errors}, report


@pytest.mark.parametrize("checker", [rejected_by_mypy, rejected_by_pyright])
@pytest.mark.slow
def test_exactly_the_wrong_calls_are_rejected(sqlite_only, checker):
    wrong = {number for number, line in enumerate(FILE.read_text().splitlines(), 1) if line.endswith("# wrong")}
    rejected, report = checker()
    assert rejected == wrong, report
