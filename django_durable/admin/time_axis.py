"""The time axis of a timeline, on which long waits are compressed so that steps stay visible."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from django_durable import instants

# A shorter pause between steps is never compressed.
_LONG_WAIT = instants.SECOND
# A compressed wait is no longer than all the time that is drawn to scale, divided by this.
_COMPRESSION = 6
# In percent of the axis, so that an instant can be seen.
_NARROWEST = 0.8


class Span(NamedTuple):
    """A stretch of time, in microseconds since the epoch."""

    start: int
    end: int


class Bar(NamedTuple):
    """A span's place on the axis, as the attributes of an SVG rectangle."""

    x: str
    width: str


class TimeAxis:
    """Places spans between `start` and `end`. Time in which no step runs is compressed if it is long."""

    def __init__(self, spans: Sequence[Span], running: Sequence[Span]) -> None:
        """`spans` are all that will be placed, and must not be empty. `running` are those in which a step ran."""
        moments = [moment for span in (*spans, *running) for moment in span]
        self.start = min(moments)
        self.end = max(moments)
        self._moments = sorted(set(moments))
        parts = [Span(*each) for each in pairwise(self._moments)]
        waits = {part for part in parts if _length(part) > _LONG_WAIT and not _is_within(part, running)}
        to_scale = sum(_length(part) for part in parts if part not in waits)
        longest_wait = max(to_scale // max(len(waits), _COMPRESSION), 1)
        lengths = [min(_length(part), longest_wait) if part in waits else _length(part) for part in parts]
        self._offsets = [0, *accumulate(lengths)]
        self.compressed = [self.bar(part) for part in sorted(waits) if _length(part) > longest_wait]

    def bar(self, span: Span) -> Bar:
        """Return the place of one of the spans that the axis was made from."""
        left = min(self._percent(span.start), 100 - _NARROWEST)
        width = max(self._percent(span.end) - left, _NARROWEST)
        return Bar(f"{left:.2f}%", f"{width:.2f}%")

    def _percent(self, moment: int) -> float:
        return 100 * self._offsets[bisect_right(self._moments, moment) - 1] / (self._offsets[-1] or 1)


def _length(span: Span) -> int:
    return span.end - span.start


def _is_within(part: Span, spans: Sequence[Span]) -> bool:
    return any(each.start <= part.start and part.end <= each.end for each in spans)
