"""Replays a run for a web page, to learn its calls' arguments and lines.

The replay runs no step and writes nothing. Workflow code may do no I/O in it, even under `ctx.unguarded()`. It has a
thread of its own, so the request goes on at the time limit whatever that code does.
"""

import hashlib
import linecache
import logging
import sys
import threading
import time
from collections.abc import Collection
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple

from django.core.cache.backends.locmem import LocMemCache
from django.db import connections
from django.utils.translation import get_language
from django.utils.translation import gettext as _

from django_durable.definition import registry
from django_durable.definition.definitions import Definition
from django_durable.engine import call_sites, execution, guard, outcomes
from django_durable.engine.history import NEW, Entry
from django_durable.engine.passes import Pass
from django_durable.engine.time_limit import TimeLimit
from django_durable.errors import WorkflowNotFoundError, first_line, message_of
from django_durable.features.exports import reading, tracing, writing
from django_durable.features.exports.file_format import Record
from django_durable.features.exports.masked_arguments import Draft, MaskedArguments, draft_of_call, sensitive_in_frame
from django_durable.runs.run_model import Run

# The kinds of call whose arguments are worth a replay.
WITH_ARGUMENTS = ("step", "undo", "child", "map")
# The latest replay of each workflow that has outlasted its request. No other begins until it has ended.
_overrunning: dict[str, threading.Thread] = {}
# Seconds that a replay has to unwind after its time limit.
_UNWIND_SECONDS = 0.2
# The most characters that are shown of a calling line, or of an error.
_LINE_LENGTH = 400
# What recent replays found, so that a page which refreshes itself does not replay the same history again. The site's
# own caches are not used, since the arguments must not leave the process.
_recent = LocMemCache(__name__, {"TIMEOUT": 60, "OPTIONS": {"MAX_ENTRIES": 50}})
_is_in_replay = ContextVar("django_durable.is_in_page_replay", default=False)


class Call(NamedTuple):
    """How a checkpoint's call was made. Its secrets are masked."""

    arguments: str
    # "file:line", or "" for an undo step.
    place: str
    line: str


class Calls(NamedTuple):
    """The calls that a replay has found, by position, and why any others are missing."""

    found: dict[int, Call]
    problem: str = ""
    # Whether a replay on request, which has more time and reads files, may find more.
    needs_request: bool = False


def calls_at(run: Run, positions: Collection[int], seconds: float, *, may_read_files: bool = False) -> Calls:
    """Replay the run for at most about `seconds`, and return the calls that made the checkpoints at these positions."""
    if not positions:
        return Calls({})
    earlier = _overrunning.get(run.workflow)
    if earlier and earlier.is_alive():
        return Calls({}, _("An earlier replay of this workflow is past its time limit, and has not ended yet."))
    deadline = time.monotonic() + seconds
    try:
        record = writing.stored_record_of(run.pk)
        if record is None:
            return Calls({})
        # A replay does not need the run's result, which may be in a file.
        record["result"] = None
        tracing.require_code(reading.snapshot_of(record))
    except WorkflowNotFoundError:
        return Calls({}, _("The web process has no code for this version of the workflow."))
    except Exception as error:
        return _stopped({}, MaskedArguments(), _text_of(error))
    if writing.places_of_files(record) and not may_read_files:
        return Calls({}, needs_request=True)
    workflow = registry.workflows[record["workflow"], record["version"]]
    request = repr((record, id(workflow), sorted(positions), seconds, get_language()))
    key = hashlib.sha256(request.encode()).hexdigest()
    calls: Calls | None = _recent.get(key)
    if calls is None:
        replay = _Replay(record, workflow, set(positions), deadline)
        calls = replay.in_own_thread(seconds)
        # The storage may work at the next try.
        if replay.has_loaded:
            _recent.set(key, calls)
    return calls


def _text_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {message_of(error)}"


def _stopped(found: dict[int, Call], writer: MaskedArguments, error: str) -> Calls:
    return Calls(found, _("The replay stopped: %(error)s") % {"error": first_line(writer.masked(error, _LINE_LENGTH))})


def _is_outside_replay(record: logging.LogRecord) -> bool:
    """Filter a log record: drop it if a page's replay made it, since the run's own passes have logged it already."""
    return not _is_in_replay.get()


class _Replay:
    """One replay, which collects the calls at the `wanted` positions. `deadline` is on the monotonic clock.

    It goes through the whole history, since any call may reveal that a value is secret.
    """

    def __init__(self, record: Record, workflow: Definition, wanted: set[int], deadline: float) -> None:
        self._record = record
        self._wanted = wanted
        self._deadline = deadline
        self._limit = TimeLimit(workflow, deadline)
        self._writer = MaskedArguments()
        self._sensitive_frames: dict[FrameType, Collection[str]] = {}
        # The arguments and the place of each call that has been found.
        self._drafts: dict[int, tuple[Draft, str]] = {}
        self._error = ""
        self.has_loaded = False

    def in_own_thread(self, seconds: float) -> Calls:
        """Run the replay, and return what it has found by the deadline. `seconds` is the limit that a message names."""
        thread = threading.Thread(target=self._run, name="durable-page-replay", daemon=True)
        thread.start()
        thread.join(self._deadline - time.monotonic() + _UNWIND_SECONDS)
        is_overrunning = thread.is_alive()
        if is_overrunning:
            _overrunning[self._record["workflow"]] = thread
        found = {position: self._masked(*each) for position, each in self._drafts.copy().items()}
        if len(found) == len(self._wanted):
            return Calls(found)
        if is_overrunning or self._limit.was_reached:
            problem = _("The replay took longer than its limit of %(seconds)g s.") % {"seconds": seconds}
            return Calls(found, problem, needs_request=True)
        if self._error:
            return _stopped(found, self._writer, self._error)
        return Calls(found, _("The replay ended before it had reached them."))

    def _masked(self, draft: Draft, place: str) -> Call:
        file, _colon, number = place.rpartition(":")
        line = linecache.getline(file, int(number or 0)).strip()
        return Call(self._writer.written(draft), place, self._writer.masked(line, _LINE_LENGTH))

    def _run(self) -> None:
        try:
            for holder, key in writing.places_of_files(self._record):
                writing.fetch_file(holder, key)
                if self._limit.is_up():
                    return
            self.has_loaded = True
            _is_in_replay.set(True)
            with self._limit.enforced(self._on_frame):
                outcome = execution.replay(reading.snapshot_of(self._record), self._prepare)
            # The error may quote a variable that was set after the last call.
            self._learn_variables()
            self._error = outcome.error
            if outcome.status == "blocked" and outcome.failed_position and outcome.cause is None:
                # The code now passes other arguments than those that this checkpoint was made with.
                self._drafts.pop(outcome.failed_position, None)
        except BaseException as error:
            self._error = _text_of(error)
        finally:
            connections.close_all()

    def _prepare(self, current: Pass) -> None:
        current.forbids_io = True

        def on_call(entry: Entry) -> None:
            if self._limit.is_up():
                current.stop(outcomes.REPLAYED)
            if entry.kind in WITH_ARGUMENTS:
                self._note_call(entry)

        current.on_call = on_call

    # Reading a mapping or a field may run the project's code.
    @guard.runs_workflow_code
    def _note_call(self, entry: Entry) -> None:
        """Learn the call's secrets, and keep its draft if it is wanted."""
        is_wanted = entry.status != NEW and entry.position in self._wanted
        try:
            self._learn_variables()
            arguments = self._writer.learn_call(*tracing.call_under_way())
            draft = draft_of_call(arguments if is_wanted else ())
        except Exception as error:
            # The workflow must not see an error from reading its argument.
            draft = Draft(None, [f"<{type(error).__name__} in an argument>"])
        if is_wanted:
            self._drafts[entry.position] = (draft, call_sites.find() or call_sites.of_branches())

    def _learn_variables(self) -> None:
        for frame, sensitive in list(self._sensitive_frames.items()):
            self._writer.learn_variables(frame, sensitive)

    def _on_frame(self, frame: FrameType) -> None:
        """Note a frame that has sensitive variables, and silence a logger that is about to handle a record."""
        if frame.f_code is logging.Logger.handle.__code__:
            # Python has no filter for all loggers, and workflow code may create one at any time.
            frame.f_locals["self"].addFilter(_is_outside_replay)
        module = frame.f_globals.get("__name__") or ""
        sensitive = () if module.partition(".")[0] in sys.stdlib_module_names else sensitive_in_frame(frame)
        if sensitive:
            self._sensitive_frames[frame] = sensitive
