"""Line plots as inline SVG. Only the lines stretch with the page, so the text keeps its size on a narrow one."""

import math
from collections.abc import Sequence
from html import escape

Line = Sequence[tuple[float, float]]
COLOURS = 6
_DASHES = ("none", "8 4", "2 4", "10 4 2 4", "4 4")  # With the colours, 30 lines that differ.


def swatch(index: int) -> str:
    return f'<svg class="swatch" aria-hidden="true"><path d="M0 6H30" {_pen(index)}/></svg>'


def plot(lines: Sequence[Line], description: str, x_label: str, capacity: float = 0, *, from_zero: bool = True) -> str:
    """`capacity` is marked on the horizontal axis, if demand gets that far."""
    xs, ys = ([point[axis] for line in lines for point in line] for axis in (0, 1))
    x_ticks, y_ticks = (_ticks(0 if from_zero else min(values), max(values)) for values in (xs, ys))

    def across(x: float) -> str:
        return f"{100 * (x - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]):.2f}"

    def down(y: float) -> str:
        return f"{100 * (y_ticks[-1] - y) / (y_ticks[-1] - y_ticks[0]):.2f}"

    parts = []
    for y in y_ticks:
        parts.append(f'<line class="grid" x2="100%" y1="{down(y)}%" y2="{down(y)}%"/>')
        parts.append(f'<text x="-8" y="{down(y)}%" dy="4" text-anchor="end">{_number(y)}</text>')
    for x in x_ticks:
        parts.append(f'<text x="{across(x)}%" y="100%" dy="20" text-anchor="middle">{_number(x)}</text>')
    parts.append(f'<text x="50%" y="100%" dy="42" text-anchor="middle">{escape(x_label)}</text>')
    if x_ticks[0] < capacity <= x_ticks[-1]:
        parts.append(f'<line class="mark" x1="{across(capacity)}%" x2="{across(capacity)}%" y2="100%"/>')
        parts.append(f'<text x="{across(capacity)}%" y="-8" text-anchor="middle">fleet size</text>')
    parts.append('<svg viewBox="0 0 100 100" preserveAspectRatio="none">')
    for index, line in enumerate(lines):
        points = " ".join(f"{across(x)},{down(y)}" for x, y in line)
        parts.append(f'<polyline points="{points}" {_pen(index)}/>')
    return f'<div class="plot"><svg role="img" aria-label="{escape(description)}">{"".join(parts)}</svg></svg></div>'


def _pen(index: int) -> str:
    return f'class="line c{index % COLOURS}" stroke-dasharray="{_DASHES[index % len(_DASHES)]}"'


def _ticks(low: float, high: float) -> list[int]:
    """Return a few round, whole numbers that span the range."""
    rough = max((high - low) / 4.5, 1)
    power: int = 10 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    first = math.floor(low / step)
    return [count * step for count in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _number(value: int) -> str:
    if value >= 1_000_000:
        return f"{value / 1_000_000:g}M"
    return f"{value / 1000:g}k" if value >= 10_000 else f"{value:,}"
