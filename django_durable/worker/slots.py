"""A number of slots that passes share. A free slot goes by priority, and then to the run that holds the fewest."""

import heapq
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from math import inf

from django_durable.runs.leases import Claim


class Request:
    """A request for one slot. `notify` is called when it is granted or refused, from any thread."""

    __slots__ = ("is_granted", "is_refused", "notify", "share", "since")

    def __init__(self, share: "Share", notify: Callable[["Request"], object]) -> None:
        self.share = share
        self.notify = notify
        self.is_granted = False
        self.is_refused = False
        # When it was made, and later when it was granted.
        self.since = time.monotonic()

    def release(self) -> None:
        """Give the slot back, or withdraw the request if it is still waiting."""
        self.share.slots.release(self)


class Share:
    """What one pass holds of one kind of slot, and what it waits for."""

    __slots__ = ("claim", "in_use", "kept_since", "place", "slots", "waiting")

    def __init__(self, slots: "Slots", claim: Claim) -> None:
        self.slots = slots
        self.claim = claim
        self.in_use: set[Request] = set()
        # Set while the pass keeps a slot between its steps. Its next request then gets that slot.
        self.kept_since: float | None = None
        self.waiting: deque[Request] = deque()
        # Identifies the share's latest entry in the queue. Its earlier entries are skipped.
        self.place = 0

    @property
    def held(self) -> int:
        return len(self.in_use) or int(self.kept_since is not None)


class Slots:
    """Grants slots to requests. Any thread may call its methods."""

    def __init__(self, count: int, on_release: Callable[[float], object] = lambda seconds: None) -> None:
        """`on_release` is told for how long a slot was held."""
        self.count = count
        self.used = 0
        self.holders: set[Share] = set()
        self.waiters: set[Share] = set()
        # When one of the `count` slots was last granted or came free.
        self.moved_at = -inf
        self._on_release = on_release
        self._queue: list[tuple[int, int, int, Share]] = []
        self._places = itertools.count(1)
        self._lock = threading.Lock()

    @property
    def is_full(self) -> bool:
        return self.used >= self.count

    def request(self, share: Share, notify: Callable[[Request], object]) -> Request:
        """Ask for a slot. It may be granted before this returns."""
        request = Request(share, notify)
        with self._lock:
            has_idle_slot = share.kept_since is not None and not share.in_use
            if not has_idle_slot and self.used >= self.count:
                share.waiting.append(request)
                if len(share.waiting) == 1:
                    self._enqueue(share)
                return request
            self._grant(request)
        notify(request)
        return request

    def release(self, request: Request) -> None:
        share = request.share
        with self._lock:
            before = share.held
            if request in share.in_use:
                share.in_use.remove(request)
            elif request in share.waiting:
                share.waiting.remove(request)
            granted = self._after_change(share, before, request.since)
        for each in granted:
            each.notify(each)

    def keep(self, share: Share) -> None:
        """Have the pass keep a slot that it is using, until `let_go`."""
        with self._lock:
            if share.in_use and share.kept_since is None:
                share.kept_since = time.monotonic()

    def let_go(self, share: Share) -> None:
        """Give back the slot that the pass has kept, if any."""
        if share.kept_since is None:
            return
        with self._lock:
            before = share.held
            since = share.kept_since or 0
            share.kept_since = None
            granted = self._after_change(share, before, since)
        for each in granted:
            each.notify(each)

    def release_all(self, share: Share) -> None:
        for request in [*share.waiting, *share.in_use]:
            self.release(request)
        self.let_go(share)

    def resize(self, count: int) -> None:
        with self._lock:
            self.count = count
            granted = self._grant_waiting()
        for each in granted:
            each.notify(each)

    def grant_extra(self, request: Request) -> None:
        """Grant a waiting request although no slot is free, unless that has been done for another already."""
        with self._lock:
            if self.used > self.count or request not in request.share.waiting:
                return
            request.share.waiting.remove(request)
            self._grant(request)
            self._enqueue(request.share)
        request.notify(request)

    def refuse(self, share: Share) -> None:
        """Refuse all that the pass waits for."""
        with self._lock:
            refused = list(share.waiting)
            share.waiting.clear()
            self._enqueue(share)
        for each in refused:
            each.is_refused = True
            each.notify(each)

    def surplus(self, waiting_since: float) -> list[Share]:
        """Return the passes that have had no slot since then, and that are behind as many runs as there are slots."""
        with self._lock:
            ahead = [each.claim.run.priority for each in self.holders]
            empty_handed = [each for each in self.waiters if not each.held]
            empty_handed.sort(key=lambda each: (-each.claim.run.priority, each.place))
            found = []
            for index, each in enumerate(empty_handed):
                rank = index + sum(priority >= each.claim.run.priority for priority in ahead)
                if rank >= self.count and each.waiting[0].since < waiting_since:
                    found.append(each)
            return found

    # The caller of these holds the lock.

    def _grant(self, request: Request) -> None:
        share = request.share
        before = share.held
        share.in_use.add(request)
        self.used += share.held - before
        self.holders.add(share)
        request.since = time.monotonic()
        request.is_granted = True
        if before < share.held and self.used <= self.count:
            self.moved_at = request.since

    def _after_change(self, share: Share, held_before: int, since: float) -> list[Request]:
        """Count a slot that the pass has given up, and return the requests that are granted as a result."""
        granted = []
        if share.held < held_before:
            self.used -= 1
            now = time.monotonic()
            if not self.is_full:
                self.moved_at = now
            self._on_release(now - since)
        if not share.held:
            self.holders.discard(share)
        elif share.waiting and not share.in_use:
            # The slot that the pass keeps has come free.
            granted.append(share.waiting.popleft())
            self._grant(granted[0])
        self._enqueue(share)
        return granted + self._grant_waiting()

    def _enqueue(self, share: Share) -> None:
        """Put the pass in its place in the queue, or take it out if it waits for nothing."""
        if share.waiting:
            share.place = next(self._places)
            self.waiters.add(share)
            heapq.heappush(self._queue, (-share.claim.run.priority, share.held, share.place, share))
        else:
            share.place = 0
            self.waiters.discard(share)

    def _grant_waiting(self) -> list[Request]:
        granted = []
        while self._queue and self.used < self.count:
            _, _, place, share = heapq.heappop(self._queue)
            if place == share.place:
                granted.append(share.waiting.popleft())
                self._grant(granted[-1])
                self._enqueue(share)
        return granted
