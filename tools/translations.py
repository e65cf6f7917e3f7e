"""Rewrite the translation files from the texts on the approver's pages and in the live tag. It needs GNU gettext.

Run `python -m tools.translations`, translate the entries that are empty, and run it again.
"""

import ast
import re
import subprocess
from pathlib import Path

from django.utils.translation.template import templatize

PACKAGE = Path(__file__).resolve().parents[1] / "django_durable"
LANGUAGES = ("de", "es", "fr")
SOURCES = (
    "apps.py",
    *(f"features/approvals/{name}.py" for name in ("admin", "api", "filters", "inbox", "models", "views", "voting")),
    "features/approvals/display_names.py",
    "features/approvals/wording.py",
    "presentation/formatting.py",
    "templates/django_durable/*.html",
    "templates/admin/django_durable/approval*.html",
    "templates/admin/django_durable/list.html",
)
# The live tag shows a run's status.
STATUSES = ("Pending", "Running", "Suspended", "Blocked", "Completed", "Failed", "Cancelled")


def texts() -> list[tuple[str, ...]]:
    """Return each text that is to be translated, with its plural if it has one."""
    found = {(each,) for each in STATUSES}
    for path in (each for pattern in SOURCES for each in PACKAGE.glob(pattern)):
        source = path.read_text()
        if path.suffix == ".html":
            text = r"""u?(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
            source = "\n".join(f"{call})" for call in re.findall(rf"\w+\({text}(?:, {text})?", templatize(source)))
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Call) and re.fullmatch("_|n?gettext(_lazy)?", getattr(node.func, "id", "")):
                found.add(tuple(each.value for each in node.args[:2] if isinstance(each, ast.Constant)))
    return sorted(found)


def file_of(language: str) -> Path:
    return PACKAGE / "locale" / language / "LC_MESSAGES" / "django.po"


def main() -> None:
    entries = ['msgid ""\nmsgstr "Content-Type: text/plain; charset=UTF-8\\n"\n']
    for singular, *plural in texts():
        lines = ["#, python-format"] if "%(" in singular else []
        lines.append(f"msgid {_quoted(singular)}")
        lines += [f"msgid_plural {_quoted(plural[0])}", 'msgstr[0] ""', 'msgstr[1] ""'] if plural else ['msgstr ""']
        entries.append("\n".join(lines) + "\n")
    template = "\n".join(entries).encode()
    for path in map(file_of, LANGUAGES):
        merged = subprocess.check_output(["msgmerge", "--quiet", "--no-fuzzy-matching", path, "-"], input=template)
        path.write_bytes(subprocess.check_output(["msgattrib", "--no-obsolete", "--no-wrap"], input=merged))
        subprocess.run(["msgfmt", "--check-format", "-o", path.with_suffix(".mo"), path], check=True)


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


if __name__ == "__main__":
    main()
