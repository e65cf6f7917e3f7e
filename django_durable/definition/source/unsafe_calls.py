"""The functions whose results would differ on a replay, and what workflow code should use instead."""

import ast
import os
import random
import secrets
import time
import uuid
from datetime import date
from typing import Any

from django.utils import crypto, timesince, timezone

_CLOCK = "reads the clock outside a step, so a replay would see another time. Use ctx.now()."
_SLEEP = "calls time.sleep(), which holds up the worker on every replay. Use ctx.sleep()."
_RANDOM = "draws a random value outside a step, so a replay would draw another. Use ctx.random()."
_SECRET = "makes a secret outside a step, so a replay would make another. Make it in a function, and call ctx.step()."
_UUID = "makes a UUID outside a step, so a replay would make another. Use ctx.uuid()."
# An argument count that no call reaches, for functions that are always unsafe.
_ALWAYS = 99

# Each row has a module, some of its functions, the problem, and the number of arguments that makes a call safe.
_UNSAFE: list[tuple[Any, str, str, int]] = [
    (time, "time time_ns monotonic monotonic_ns perf_counter perf_counter_ns clock_gettime", _CLOCK, _ALWAYS),
    (time, "process_time process_time_ns thread_time thread_time_ns clock_gettime_ns", _CLOCK, _ALWAYS),
    (time, "asctime ctime gmtime localtime", _CLOCK, 1),
    (time, "strftime", _CLOCK, 2),
    (time, "sleep", _SLEEP, _ALWAYS),
    (timezone, "now", _CLOCK, _ALWAYS),
    (timezone, "localdate localtime", _CLOCK, 1),
    (timesince, "timesince timeuntil", _CLOCK, 2),
    (random, "Random", _RANDOM, 1),
    (random, "SystemRandom", _RANDOM, _ALWAYS),
    (secrets, "choice randbelow randbits token_bytes token_hex token_urlsafe", _SECRET, _ALWAYS),
    (os, "urandom getrandom", _SECRET, _ALWAYS),
    (crypto, "get_random_string", _SECRET, _ALWAYS),
    (uuid, "uuid1 uuid4 uuid6 uuid7", _UUID, _ALWAYS),
    (uuid, "uuid8", _UUID, 3),
]


def problem_with(call: ast.Call, function: Any) -> str | None:
    """Return what is wrong with this call of `function` in workflow code, or None."""
    # timezone.localtime(timezone=zone) still reads the clock.
    count = len(call.args) + sum(each.arg != "timezone" for each in call.keywords)
    for module, names, problem, harmless_from in _UNSAFE:
        if count < harmless_from and any(function is getattr(module, name, module) for name in names.split()):
            return problem
    is_method = callable(function) and type(function).__name__ in ("method", "builtin_function_or_method")
    if not is_method:
        return None
    owner = function.__self__
    if isinstance(owner, type) and issubclass(owner, date) and function.__name__ in ("now", "today", "utcnow"):
        return _CLOCK
    # The functions of the random module are methods of one hidden generator.
    return _RANDOM if isinstance(owner, random.Random) else None
