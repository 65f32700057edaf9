"""Rows of a comparison with a peer, and their table and plot."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape


@dataclass(frozen=True, kw_only=True)
class Row:
    """`jaxq` and `peer` are rates in `unit`, so more is better. None is "not measured".

    `target` is the ratio to reach. `share` is jaxq's part of the measured `limit`, such as memory bandwidth.
    A `note` says why a row was not measured.
    """

    name: str
    unit: str
    peer_name: str
    jaxq: float | None = None
    peer: float | None = None
    target: float | None = None
    share: float | None = None
    limit: str = ""
    note: str = ""

    @property
    def ratio(self) -> float | None:
        return self.jaxq / self.peer if self.jaxq and self.peer else None


def alternate(
    sides: Sequence[Callable[[], Sequence[float]]],
    repeats: int,
    summary: Callable[[Sequence[float]], float] = statistics.median,
) -> list[list[float]]:
    """The `summary` of each side's figures. Sides take turns, so that the machine's drift meets all alike."""
    runs = [[side() for side in sides] for _ in range(repeats)]
    return [list(map(summary, zip(*side, strict=True))) for side in zip(*runs, strict=True)]


def markdown(header: Sequence[str], lines: Sequence[Sequence[object]]) -> str:
    return "\n".join(
        "| " + " | ".join(map(str, line)) + " |" for line in [header, ["---"] * len(header), *lines]
    )


def table(rows: Sequence[Row]) -> str:
    def cells(row: Row) -> list[str]:
        target = f"{row.target:g}x" if row.target else ""
        share = f"{row.share:.0%} of {row.limit}" if row.share else ""
        if row.jaxq is None or row.peer is None or row.ratio is None:
            own = f"{row.jaxq:.4g} {row.unit}" if row.jaxq else row.note.replace("|", "/") or "not measured"
            return [row.name, own, row.peer_name, "", target, share]
        verdict = (" met" if row.ratio >= row.target else " **missed**") if row.target else ""
        rates = [f"{row.jaxq:.4g} {row.unit}", f"{row.peer:.4g} ({row.peer_name})"]
        return [row.name, *rates, f"{row.ratio:.2f}x", target + verdict, share]

    return markdown(["", "jaxq", "peer", "ratio", "target", "share of the limit"], list(map(cells, rows)))


def plot(rows: Sequence[Row]) -> str:
    """An SVG with a bar for each measured ratio, and a tick at its target."""
    measured = [(row, row.ratio) for row in rows if row.ratio]
    top = math.ceil(max((max(ratio, row.target or 1) for row, ratio in measured), default=1))
    left, unit, height = 330, 360 / top, 26 * len(measured) + 36
    parts = [f'<rect width="760" height="{height}" fill="white"/>']
    parts.append(f'<path d="M{left + unit} 4V{height - 26}" stroke="#888" stroke-dasharray="3"/>')
    for i, (row, ratio) in enumerate(measured):
        y, colour = 8 + 26 * i, "#2a7ab0" if ratio >= (row.target or 0) else "#d0743c"
        parts.append(f'<text x="{left - 8}" y="{y + 14}" text-anchor="end">{escape(row.name)}</text>')
        parts.append(f'<rect x="{left}" y="{y}" width="{ratio * unit:.1f}" height="18" fill="{colour}"/>')
        parts.append(
            f'<text x="{left + max(ratio, row.target or 0) * unit + 6:.1f}" y="{y + 14}">{ratio:.2f}x</text>'
        )
        if row.target:
            parts.append(
                f'<path d="M{left + row.target * unit:.1f} {y - 2}v22" stroke="black" stroke-width="2"/>'
            )
    parts.append(
        f'<text x="{left}" y="{height - 8}">Speed over the peer\'s. Dashed: equal. Black: the target.</text>'
    )
    style = f'width="760" height="{height}" font-family="sans-serif" font-size="13"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {style}>\n' + "\n".join(parts) + "\n</svg>\n"
