"""A line plot with a logarithmic y axis, as SVG."""

import itertools
import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _HEIGHT = 720, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 590, 24, 350
_COLOURS = ("#d55e00", "#0072b2", "#009e73", "#666666")


class Line(NamedTuple):
    name: str
    points: Sequence[tuple[float, float]]
    labels: Sequence[str] = ()


def log_plot(lines: Sequence[Line], x_label: str, y_label: str) -> str:
    """Points that a logarithm cannot place are left out."""
    placed = [(x, y) for line in lines for x, y in line.points if 0 < y < math.inf] or [(0, 1)]
    xs, ys = zip(*placed, strict=True)
    x_ticks, y_ticks = _even_ticks(min(xs), max(xs)), _log_ticks(min(ys), max(ys))

    def across(x: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (x - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]), 1)

    def down(y: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * math.log(y / y_ticks[0], y_ticks[-1] / y_ticks[0]), 1)

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for y in y_ticks:
        parts.append(f'<path d="M{_LEFT} {down(y)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(_text(f"{y:g}", _LEFT - 8, down(y) + 4, 'text-anchor="end"'))
    parts += [_text(f"{x:g}", across(x), _BOTTOM + 18) for x in x_ticks]
    parts.append(_text(x_label, (_LEFT + _RIGHT) / 2, _HEIGHT - 10))
    parts.append(_text(y_label, -(_TOP + _BOTTOM) / 2, 18, 'text-anchor="middle" transform="rotate(-90)"'))
    for number, (line, colour) in enumerate(zip(lines, itertools.cycle(_COLOURS))):
        labelled = itertools.zip_longest(line.points, line.labels)
        points = [(across(x), down(y), label) for (x, y), label in labelled if 0 < y < math.inf]
        path = " ".join(f"{x},{y}" for x, y, _ in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>' for x, y, _ in points]
        parts += [_text(label, x + 6, y - 6, f'fill="{colour}"') for x, y, label in points if label]
        parts.append(_text(line.name, _RIGHT + 16, _TOP + 12 + 20 * number, f'fill="{colour}"'))
    size = f'width="{_WIDTH}" height="{_HEIGHT}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def _text(text: str, x: float, y: float, attributes: str = 'text-anchor="middle"') -> str:
    return f'<text x="{x:g}" y="{y:g}" {attributes}>{escape(text)}</text>'


def _even_ticks(low: float, high: float) -> list[float]:
    steps = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    step = next(step for step in steps if 8 * step >= high - low)
    first = math.floor(low / step)
    return [step * i for i in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)) - 1, math.floor(math.log10(high)) + 2)
    ticks = [digit * 10.0**power for power in powers for digit in ((1, 2, 5) if high < 300 * low else (1,))]
    first = max(i for i, tick in enumerate(ticks) if tick <= low)
    return ticks[first : next(i for i, tick in enumerate(ticks) if tick > high) + 1]
