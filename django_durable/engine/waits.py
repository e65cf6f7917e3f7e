"""The workflow's side of a signal. Every kind of wait is this one, on one or more sources."""

import json
import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from django_durable import bounds, instants, log
from django_durable.db.connections import is_postgres
from django_durable.durations import Duration, timeout_span
from django_durable.engine import outcomes, pass_cache
from django_durable.engine.history import NEW, Entry
from django_durable.engine.mismatches import place_of
from django_durable.engine.outcomes import Outcome
from django_durable.engine.passes import Pass
from django_durable.errors import ChildError, ConfigError, PayloadError, SignalTimeoutError, UnreadablePayloadError
from django_durable.names import check_token
from django_durable.payloads import UNTYPED, Codec, codec_for, dumps
from django_durable.payloads.callback import read_payload
from django_durable.runs import checkpoint_kinds, run_sql
from django_durable.runs.checkpoint_model import SETTLED
from django_durable.signals import token_prefixes, wait_sql, waiters

_NEVER = 2**62
# In a checkpoint's detail, which a replay would otherwise have to parse for every wait.
_REFUSED = '"refused":true'
_TOKEN_BUSY = Outcome("waits for a sender's transaction to end", status="pending", due_in=instants.SECOND // 2)


class _OutOfTurn(Exception):
    """The signal for which a branch was woken has expired, and its next may have been sent after another branch's."""


class Source:
    """Something to wait for: a token, and how to read what arrives on it."""

    # Only one signal ever arrives, and later waits return it again.
    single: ClassVar[bool] = False
    # A signal that was sent is taken, even if the deadline has passed.
    beats_deadline: ClassVar[bool] = False
    expires_at: int | None = None
    # The payload of a `single` source, once this pass has seen it.
    known: str | None = None

    def __init__(self, token: str) -> None:
        self.token = token

    def read(self, payload: str, codec: Codec) -> Any:
        return read_payload(payload, codec)

    def expire(self) -> str:
        """The payload that stands for no signal having come by `expires_at`."""
        raise NotImplementedError


class Handle:
    """What users hold of a source: a hook, an approval, a child or a subscription."""

    def __init__(self, current: Pass, source: Source) -> None:
        self._pass = current
        self._source = source

    def _stand_for(self, other: "Handle") -> None:
        self._pass, self._source = other._pass, other._source


def schema_codec(schema: Any) -> Codec:
    return UNTYPED if schema is None else codec_for(schema, "The payload")


def wait_for(
    current: Pass,
    kind: str,
    name: str,
    source: Source,
    span: int | None,
    codec: Codec = UNTYPED,
    label: str = "",
) -> Any:
    if current.schemas is not None:
        current.schemas[source.token] = codec
    if source.known:
        return source.read(source.known, current.codec(codec))
    return _read(current, _wait(current, kind, name, [source], span, label or name), source, codec)


def wait_for_signal(current: Pass, token: str, timeout: Duration | None, schema: Any, name: str | None = None) -> Any:
    token, span, codec = check_token(token), timeout_span(timeout), schema_codec(schema)
    return wait_for(current, "signal", name or token, Source(token), span, codec, token)


def wait_for_any(current: Pass, given: Mapping[str, str | Handle], span: int | None) -> tuple[str, Any]:
    if not isinstance(given, Mapping) or not 0 < len(given) <= bounds.WAIT_SOURCES:
        raise ConfigError(f'wait_for_any takes a dict of 1 to {bounds.WAIT_SOURCES} entries: {{"paid": token}}.')
    # Sorted, so that reordering the dict is safe for runs in flight.
    keys = sorted(given, key=str)
    sources = [each._source if isinstance(each := given[key], Handle) else Source(check_token(each)) for key in keys]
    if len({source.token for source in sources}) < len(sources):
        raise ConfigError("wait_for_any was given the same token or handle twice. Remove one.")
    for key, source in zip(keys, sources, strict=True):
        if source.known:
            return key, source.read(source.known, current.codec(UNTYPED))
    if current.schemas is not None:
        current.schemas.update({source.token: UNTYPED for source in sources})
    name = ", ".join(ascii(key).strip("'") for key in keys)
    entry = _wait(current, "any", name, sources, span, name)
    index = _tokens(entry).index(entry.token)
    return keys[index], _read(current, entry, sources[index], UNTYPED)


def _wait(current: Pass, kind: str, name: str, sources: Sequence[Source], span: int | None, label: str) -> Entry:
    """The checkpoint of a wait that a signal has ended."""
    mode = current.mode
    with mode.listening([source.token for source in sources]):
        entry = current.advance(kind, name)
        while entry.status not in SETTLED:
            _attend(current, entry, sources, span)
    if entry.status == "timed_out":
        raise current.note_source(SignalTimeoutError(label), entry)
    return entry


def _attend(current: Pass, entry: Entry, sources: Sequence[Source], span: int | None) -> None:
    """Returns when the wait has ended, or when the pass has lingered until its run's next claim."""
    mode = current.mode
    needs_filling = bool(token_prefixes.filled_on_demand([source.token for source in sources]))
    awaited = checkpoint_kinds.named(entry.kind).log_phrase.format(kind=entry.kind, name=entry.name)
    is_resumed = entry.status != NEW and not _is_reopened(entry)
    look = partial(_look, current, entry, sources, span, is_resumed=is_resumed)
    if entry.status == NEW and len(sources) == 1 and not needs_filling and _may_begin_at_once(current):
        if not _begin_at_once(current, entry, sources[0], span):
            look(takes=True, may_have_begun=True)
    elif mode.must_look(entry, len(sources)) or needs_filling:
        # Among branches it takes a signal only once the pause has found that to be the run's earliest.
        look(takes=not mode.in_branches)
    while entry.status == "waiting":
        if pass_cache.pause(current, entry, f"waits for {awaited}"):
            return
        look(takes=True)
    log.event(current.run, "timed out waiting for %s" if entry.token is None else "got %s", awaited)
    mode.deliver(entry)


def _may_begin_at_once(current: Pass) -> bool:
    """Not if there are branches to order, signals that are offered again, or crashes to forgive."""
    return not (current.mode.in_branches or current.run.rewind_state or current.claim.lease.crashes) and is_postgres()


def _begin_at_once(current: Pass, entry: Entry, source: Source, span: int | None) -> bool:
    """What `_look` would do, in a commit that other passes share."""
    row: dict[str, Any] = {
        **current.claim.lease.fence(),
        **entry.place(),
        "token": source.token,
        "detail": _detail_of([source]),
        "span": span,
        "expires_at": source.expires_at,
    }
    current.runner.between_steps(current.claim, current.connections)
    with current.engine_queries():
        if not current.journal.try_write(wait_sql.begin, [row]):
            return False
    entry.detail, (entry.status, entry.result, entry.token, entry.wake_at) = row["detail"], row["written"]
    current.note_written(entry)
    return True


def _read(current: Pass, entry: Entry, source: Source, codec: Codec) -> Any:
    """The payload through its schema. Whether it fitted is an outcome like any other, and must not change."""
    payload = entry.result or "null"
    codec = current.codec(codec)
    # Once a later checkpoint exists, the run may have acted on what it read here.
    is_latest = not current.mode.has_followers
    if is_latest and not current.replay_only and (filled := codec.with_defaults(payload)) != payload:
        entry.result = payload = filled
        current.write([(entry, 0)])
    if source.single:
        source.known = payload
    was_refused = _REFUSED in (entry.detail or "")
    try:
        value = source.read(payload, codec)
    except ChildError as error:
        current.note_source(error, entry)
        raise
    except UnreadablePayloadError as error:
        current.block(f'The wait for "{entry.name}" at {place_of(entry)} cannot be read. {error}')
    except PayloadError as misfit:
        # Format 1 did not record refusals, so there the workflow may well have met this one before.
        if not was_refused and (is_latest or current.run.format > 1):
            _revise(current, entry, is_latest, True, str(misfit))
        raise
    if was_refused:
        _revise(current, entry, is_latest, False, "The payload was refused then, and fits the schema now.")
    return value


def _revise(current: Pass, entry: Entry, is_latest: bool, refused: bool, change: str) -> None:
    if not is_latest:
        current.block(f'The wait for "{entry.name}" at {place_of(entry)} cannot be replayed. {change}')
    if not current.replay_only:
        entry.detail = dumps({**json.loads(entry.detail or ""), "refused": refused})
        current.write([(entry, 0)])


def _detail_of(sources: Sequence[Source]) -> str:
    return dumps({"tokens": [source.token for source in sources]})


def _tokens(entry: Entry) -> list[Any]:
    return list(json.loads(entry.detail or "")["tokens"])


def _is_reopened(entry: Entry) -> bool:
    return "reopened" in json.loads(entry.detail or "")


def _look(
    current: Pass,
    entry: Entry,
    sources: Sequence[Source],
    span: int | None,
    *,
    is_resumed: bool,
    takes: bool,
    may_have_begun: bool = False,
) -> None:
    """With the run locked: park on the tokens, then take a signal, or time out, or leave the wait open."""
    with current.transaction(entry) as now:
        # A shared commit whose answer was lost may have been made, and have taken a signal.
        if may_have_begun and run_sql.history(run_id=entry.run_id, since=entry.position):
            current.stop(outcomes.HANDED_BACK)
        is_new = entry.status == NEW or _is_reopened(entry)
        if is_new:
            entry.detail = _detail_of(sources)
            deadlines = [None if span is None else now + span, *(source.expires_at for source in sources)]
            entry.wake_at = min((each for each in deadlines if each is not None), default=None)
        # A wait keeps the tokens and the deadline that it began with, whatever the code says now.
        by_token = dict(zip(_tokens(entry), sources, strict=False))
        # Parking for a signal that is offered again would take the token from a run that has come to wait on it.
        is_offered = current.redelivered.has_any(by_token)
        held = [] if is_offered else _park(current, entry, list(by_token))
        for rules, tokens in token_prefixes.filled_on_demand(held).items():
            rules.fill(tokens)
        deadline = _NEVER if entry.wake_at is None else entry.wake_at
        cutoffs = {token: _NEVER if is_new or by_token[token].beats_deadline else deadline for token in held}
        arrived = None
        try:
            if takes:
                arrived = current.redelivered.take(by_token) if is_offered else _take(current, cutoffs, now, is_resumed)
        except _OutOfTurn:
            return
        if arrived is None and takes and now >= deadline:
            expired = [each for each in by_token.items() if (each[1].expires_at or _NEVER) <= now]
            arrived = (expired[0][0], expired[0][1].expire()) if expired else None
        elif arrived is None:
            if is_new:
                current.record(entry, "waiting")
            return
        waiters.unpark(entry.run_id, entry.position)
        entry.token, entry.result = arrived or (None, None)
        current.record(entry, "completed" if arrived else "timed_out")


def _take(current: Pass, cutoffs: Mapping[str, int], now: int, is_resumed: bool) -> tuple[str, str] | None:
    """Consume the oldest signal that had not expired when the wait began. Returns its token and its payload."""
    while head := waiters.oldest(cutoffs):
        if head.expires_at is not None and head.expires_at <= now:
            # What an earlier pass left open was there before a signal of the same instant.
            began = waiters.open_since(head.token, current.signalled_at) - is_resumed
            if head.expires_at <= began:
                waiters.drop_expired(head.token, began)
                if current.mode.in_branches:
                    raise _OutOfTurn
                continue
        if taken := waiters.take(current.run.run_id, head):
            if is_resumed and current.signalled_at is None:
                current.signalled_at = taken.sent_at
            return taken.token, taken.payload
    return None


def _park(current: Pass, entry: Entry, tokens: list[str]) -> list[str]:
    """Become the waiter on each token, unless this wait has been replaced. Returns the tokens that it holds."""
    held = []
    if entry.status != NEW:
        held = waiters.tokens_held(entry.run_id, entry.position)
        if len(held) == len(tokens) or waiters.was_replaced(entry.run_id, entry.position):
            return held
    try:
        wanted = set(tokens) - set(held)
        # A sender cannot see a broadcast that came before its signal and has not been copied yet.
        run_decides = current.mode.in_branches or bool(token_prefixes.filled_on_demand(tokens))
        replaced = waiters.park(entry.run_id, entry.position, wanted, entry.wake_at, run_decides)
    except waiters.TokenBusy:
        current.stop(_TOKEN_BUSY)
    for run_id, token in replaced:
        message = "replaced run %r as the waiter on token %r; give each run its own token"
        log.event(current.run, message, run_id, token, level=logging.WARNING)
    return tokens
