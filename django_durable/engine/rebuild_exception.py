"""Rebuilds a step's exception from its checkpoint, with its type, message, causes and stack, for error trackers.

The step may have failed in another pass and another process. Nothing is imported, and no constructor is called.
"""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any

from django_durable.errors import StepError, message_of

_CHAIN_SEPARATOR = re.compile(
    r"\n\n(?:The above exception was the direct cause|During handling of the above exception).*:\n\n"
)
# Frames are indented, as is all of an exception group, whose own frames have one bar. The type and message follow.
_PARTS = re.compile(r"(?:Traceback .*\n)?((?: .*\n?)*)([^:\n]*):? ?((?s:.*))")
_FRAME = re.compile(r'^(?:  \| )?  File "(.+)", line (\d{1,9}), in (.+)$', re.MULTILINE)
_HERE = compile("here()", "", "eval")


def rebuild(error: StepError) -> BaseException:
    """Parse the stored traceback, and return the step's exception with its chain of causes."""
    modules = {vars(each).get("__file__"): name for name, each in sys.modules.copy().items() if type(each) is type(sys)}
    sections = _CHAIN_SEPARATOR.split(error.traceback)
    earlier = None
    for index, section in enumerate(sections, 1):
        frames, kind, message = _PARTS.findall(section)[0]
        if index == len(sections):
            rebuilt = _exception(error._types, error.message)
        else:
            rebuilt = _exception([kind if "." in kind else f"builtins.{kind or 'Exception'}"], message.strip())
        # Go through BaseException, since an exception that is a frozen dataclass refuses to have attributes set.
        BaseException.__setattr__(rebuilt, "__cause__", earlier)
        earlier = rebuilt.with_traceback(_traceback(frames, modules))
    return rebuilt


def _exception(types: Sequence[str], message: str) -> BaseException:
    """Return an exception with this message, of the closest class that can be made. `types` is the original's MRO."""
    for kind in _classes(types or ["builtins.Exception"], message):
        with suppress(Exception):
            made = kind.__new__(kind)
            made.args = (message,)
            if message_of(made) == message:
                return made
    return Exception(message)


def _classes(types: Sequence[str], message: str) -> Iterator[type[BaseException]]:
    """Yield the original class if it is loaded, and then stand-ins with the same name.

    A stand-in serves when the class is gone, or formats its own message.
    """
    module, _, name = types[0].rpartition(".")
    members = {"__module__": module, "__str__": lambda self: message}
    own = _loaded_class(types[0])
    if own:
        yield own
    for base in filter(None, map(_loaded_class, [*types, "builtins.Exception"])):
        if base.__module__ == "builtins":
            yield type(name, (base,), members)


def _loaded_class(path: str) -> type[BaseException] | None:
    """Return the exception class at this dotted path, if its module has been imported already."""
    module, _, name = path.rpartition(".")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return found if isinstance(found, type) and issubclass(found, BaseException) else None


def _traceback(text: str, modules: dict[Any, str]) -> TracebackType | None:
    """Build a traceback object from the frames in a printed traceback."""
    link = None
    for file, line, function in reversed(_FRAME.findall(text)):
        # Python makes a frame only by running code. This code is a constant, and is only given another name.
        code = _HERE.replace(co_filename=file, co_name=function, co_qualname=function)
        frame = eval(code, {"__name__": modules.get(file), "here": sys._getframe}, {})
        link = TracebackType(link, frame, -1, int(line))
    return link
