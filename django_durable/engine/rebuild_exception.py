"""Makes a step's exception again from its checkpoint, with its type, message, causes and stack, for error trackers.

The step may have failed in another pass and another process. Nothing is imported, and no constructor is called.
"""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any

from django_durable.errors import StepError, message_of

_LINK = re.compile(r"\n\n(?:The above exception was the direct cause|During handling of the above exception).*:\n\n")
# Frames are indented, as is all of an exception group, whose own frames have one bar. The type and message follow.
_PARTS = re.compile(r"(?:Traceback .*\n)?((?: .*\n?)*)([^:\n]*):? ?((?s:.*))")
_FRAME = re.compile(r'^(?:  \| )?  File "(.+)", line (\d{1,9}), in (.+)$', re.MULTILINE)
_HERE = compile("here()", "", "eval")


def rebuild(error: StepError) -> BaseException:
    modules = {vars(each).get("__file__"): name for name, each in sys.modules.copy().items() if type(each) is type(sys)}
    sections, earlier = _LINK.split(error.traceback), None
    for index, section in enumerate(sections, 1):
        frames, kind, message = _PARTS.findall(section)[0]
        if index == len(sections):
            revived = _exception(error._types, error.message)
        else:
            revived = _exception([kind if "." in kind else f"builtins.{kind or 'Exception'}"], message.strip())
        # As BaseException does it, since a frozen dataclass refuses to have attributes set.
        BaseException.__setattr__(revived, "__cause__", earlier)
        earlier = revived.with_traceback(_traceback(frames, modules))
    return revived


def _exception(types: Sequence[str], message: str) -> BaseException:
    for kind in _classes(types or ["builtins.Exception"], message):
        with suppress(Exception):
            made = kind.__new__(kind)
            made.args = (message,)
            if message_of(made) == message:
                return made
    return Exception(message)


def _classes(types: Sequence[str], message: str) -> Iterator[type[BaseException]]:
    """The class itself, and then stand-ins of its name, for one that is gone or that words its own message."""
    module, _, name = types[0].rpartition(".")
    members = {"__module__": module, "__str__": lambda self: message}
    if own := _loaded(types[0]):
        yield own
    for base in filter(None, map(_loaded, [*types, "builtins.Exception"])):
        if base.__module__ == "builtins":
            yield type(name, (base,), members)


def _loaded(path: str) -> type[BaseException] | None:
    module, _, name = path.rpartition(".")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return found if isinstance(found, type) and issubclass(found, BaseException) else None


def _traceback(text: str, modules: dict[Any, str]) -> TracebackType | None:
    link = None
    for file, line, function in reversed(_FRAME.findall(text)):
        # Python makes a frame only by running code. This code is a constant, and is only given another name.
        code = _HERE.replace(co_filename=file, co_name=function, co_qualname=function)
        frame = eval(code, {"__name__": modules.get(file), "here": sys._getframe}, {})
        link = TracebackType(link, frame, -1, int(line))
    return link
