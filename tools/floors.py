"""Prints a pin for each dependency, the extras' too, at the lowest version that pyproject.toml allows."""

import re
import sys
import tomllib
from pathlib import Path

_FLOOR = re.compile(r"(?P<name>[\w.-]+)(\[.*\])?>=(?P<version>[\d.]+)(,.*)?")


def pin(requirement: str) -> str:
    floor = _FLOOR.fullmatch(requirement)
    if not floor:
        sys.exit(f"{requirement!r} in pyproject.toml has no lowest version to test. Write it as name>=version.")
    return f"{floor['name']}=={floor['version']}"


def main() -> None:
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
    for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
        print(*map(pin, requirements), sep="\n")


if __name__ == "__main__":
    main()
