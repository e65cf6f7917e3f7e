"""The chart of the runs that ended in the last 24 hours.

Coordinates are percentages, so that the chart stretches and its text does not.
"""

from datetime import datetime
from typing import Any

from django.utils.translation import gettext as _

from django_durable import instants
from django_durable.features.monitoring.admin import formatting
from django_durable.presentation.admin import display
from django_durable.runs.run_model import Run

# The parts of a bar, from the bottom up. Failed runs come first, so that failures share a baseline and can be compared.
_STACK = ("failed", "cancelled", "completed")
# The least height of a part, in percent. One failure among thousands of endings must still show.
_MIN_HEIGHT = 1.5
_LABEL_EVERY = 6


def draw(hours: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the template context for the chart, from the "endings" of `stats()`."""
    exact = all(each["exact"] for each in hours)
    totals = {status: sum(each[status] for each in hours) for status in _STACK}
    top = _round_up(max(sum(each[status] for status in _STACK) for each in hours))
    counts = {status: formatting.number(total, exact) for status, total in totals.items()}
    return {
        "exact": exact,
        "is_empty": not any(totals.values()),
        "summary": _summary(counts),
        "legend": [(status, Run.Status(status).label, counts[status]) for status in reversed(_STACK)],
        "lines": [("0%", formatting.number(top)), ("50%", formatting.number(top // 2)), ("100%", "0")],
        "bars": [_bar(each, index, len(hours), top) for index, each in enumerate(hours)],
    }


def _round_up(highest: int) -> int:
    """Return the top of the scale: a round number, no less than `highest`, whose half is a round number too."""
    power = 10 ** (len(str(highest)) - 1)
    candidates = (each * power for each in (1, 2, 3, 4, 6, 8, 10))
    return next(int(top) for top in candidates if top >= highest and top % 2 == 0)


def _summary(counts: dict[str, str]) -> str:
    return _("%(completed)s completed, %(failed)s failed, %(cancelled)s cancelled") % counts


def _bar(hour: dict[str, Any], index: int, bar_count: int, top: int) -> dict[str, Any]:
    """Return the labels and the coordinates of one hour's stacked bar."""
    began = instants.to_datetime(instants.from_datetime(datetime.fromisoformat(hour["hour"])))
    counts = {status: formatting.number(hour[status], hour["exact"]) for status in reversed(_STACK)}
    width = 100 / bar_count
    level = 100.0
    parts = []
    for status in _STACK:
        if hour[status]:
            height = max(100 * hour[status] / top, _MIN_HEIGHT)
            level -= height
            parts.append({"status": status, "y": f"{level:.2f}%", "height": f"{height:.2f}%"})
    return {
        "time": display.format_time(began, "TIME_FORMAT"),
        "is_labelled": index % _LABEL_EVERY == _LABEL_EVERY - 1,
        "exact": hour["exact"],
        "counts": counts.values(),
        "summary": _summary(counts),
        "x": f"{(index + 0.12) * width:.2f}%",
        "middle": f"{(index + 0.5) * width:.2f}%",
        "width": f"{0.76 * width:.2f}%",
        "parts": parts,
    }
