"""The chart of the last day's endings. Places are percentages, so that it stretches and its text does not."""

from datetime import datetime
from typing import Any

from django.utils.translation import gettext as _

from django_durable import instants
from django_durable.features.monitoring.admin import words
from django_durable.presentation.admin import display
from django_durable.runs.run_model import Run

# From the bottom up, so that failures share a baseline and can be compared.
_STACK = ("failed", "cancelled", "completed")
# One failure among thousands of endings must still show.
_THINNEST = 1.5
_LABEL_EVERY = 6


def draw(hours: list[dict[str, Any]]) -> dict[str, Any]:
    exact = all(each["exact"] for each in hours)
    totals = {status: sum(each[status] for each in hours) for status in _STACK}
    top = _round_up(max(sum(each[status] for status in _STACK) for each in hours))
    counts = {status: words.number(total, exact) for status, total in totals.items()}
    return {
        "exact": exact,
        "is_empty": not any(totals.values()),
        "summary": _summary(counts),
        "legend": [(status, Run.Status(status).label, counts[status]) for status in reversed(_STACK)],
        "lines": [("0%", words.number(top)), ("50%", words.number(top // 2)), ("100%", "0")],
        "bars": [_bar(each, index, len(hours), top) for index, each in enumerate(hours)],
    }


def _round_up(most: int) -> int:
    """To a round number whose half is one too."""
    power = 10 ** (len(str(most)) - 1)
    return next(int(top) for each in (1, 2, 3, 4, 6, 8, 10) if (top := each * power) >= most and top % 2 == 0)


def _summary(counts: dict[str, str]) -> str:
    return _("%(completed)s completed, %(failed)s failed, %(cancelled)s cancelled") % counts


def _bar(hour: dict[str, Any], index: int, of: int, top: int) -> dict[str, Any]:
    began = instants.to_datetime(instants.from_datetime(datetime.fromisoformat(hour["hour"])))
    counts = {status: words.number(hour[status], hour["exact"]) for status in reversed(_STACK)}
    width, level, parts = 100 / of, 100.0, []
    for status in _STACK:
        if hour[status]:
            height = max(100 * hour[status] / top, _THINNEST)
            level -= height
            parts.append({"status": status, "y": f"{level:.2f}%", "height": f"{height:.2f}%"})
    return {
        "time": display.moment(began, "TIME_FORMAT"),
        "is_labelled": index % _LABEL_EVERY == _LABEL_EVERY - 1,
        "exact": hour["exact"],
        "counts": counts.values(),
        "summary": _summary(counts),
        "x": f"{(index + 0.12) * width:.2f}%",
        "middle": f"{(index + 0.5) * width:.2f}%",
        "width": f"{0.76 * width:.2f}%",
        "parts": parts,
    }
