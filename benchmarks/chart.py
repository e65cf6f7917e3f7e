"""The four headline comparisons as an SVG of bar charts."""

from collections.abc import Iterator
from html import escape

from benchmarks.results import Results
from benchmarks.tables import NAMES, number
from benchmarks.targets import DRAIN, LATENCY, LATENESS, WAITS, Comparison

PANELS = (DRAIN, WAITS, LATENCY, LATENESS)
COLOURS = {"durable": "#0c4b33", "sqlite": "#44b78b", "absurd": "#9aa0a6", "dbos": "#9aa0a6"}
PANEL_WIDTH, PANEL_HEIGHT, MARGIN = 390, 135, 16
LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT = 135, 190, 22


def panel(row: Comparison, results: Results) -> Iterator[str]:
    values = {system: results.median(row.workload, system, row.figure) or 0 for system in COLOURS}
    longest = max(values.values()) or 1
    yield f'<text y="12" font-weight="bold">{escape(row.label)}</text>'
    yield f'<text y="27" fill="#5f6368">{"higher" if row.higher_is_better else "lower"} is better</text>'
    for index, (system, value) in enumerate(values.items()):
        top = 35 + index * ROW_HEIGHT
        width = max(1, round(BAR_WIDTH * value / longest))
        yield f'<text y="{top + 12}">{NAMES[system]}</text>'
        yield f'<rect x="{LABEL_WIDTH}" y="{top}" width="{width}" height="16" fill="{COLOURS[system]}"/>'
        yield f'<text x="{LABEL_WIDTH + width + 5}" y="{top + 12}">{number(value)}</text>'


def render(results: Results) -> str:
    width, height = 2 * PANEL_WIDTH + MARGIN, 2 * PANEL_HEIGHT + MARGIN + 8
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="#202124">',
        "<title>This project beside Absurd and DBOS</title>",
        '<rect width="100%" height="100%" fill="#fff"/>',
    ]
    for index, row in enumerate(PANELS):
        down, across = divmod(index, 2)
        lines.append(f'<g transform="translate({MARGIN + across * PANEL_WIDTH} {MARGIN + down * PANEL_HEIGHT})">')
        lines.extend(panel(row, results))
        lines.append("</g>")
    return "\n".join([*lines, "</svg>", ""])
