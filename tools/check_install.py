"""Installs a built wheel, and then the git repository, into new environments, and follows the docs in each."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tools.examples import ROOT, Project

SHIPPED = ["py.typed", "static/django_durable/admin.css", "templates/admin/django_durable/run.html"]


def install(folder: Path, requirement: str) -> Path:
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    subprocess.run([sys.executable, "-m", "pip", "--python", folder, "install", "--quiet", requirement], check=True)
    (package,) = folder.glob("lib/*/site-packages/django_durable")
    assert [name for name in SHIPPED if not (package / name).exists()] == []
    return folder / "bin/python"


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)

        def project(python: Path) -> Project:
            return Project(Path(tempfile.mkdtemp(dir=scratch)), python)

        subprocess.run([sys.executable, "-m", "build", "--quiet", "--outdir", scratch, ROOT], check=True)
        python = install(scratch / "from-wheel", f"{next(scratch.glob('*.whl'))}[testing]")
        project(python).follow_readme()
        project(python).follow_tutorial()
        project(install(scratch / "from-git", f"git+{ROOT.as_uri()}")).follow_readme()
    print("The wheel and the git repository each install and run a workflow.")


if __name__ == "__main__":
    main()
