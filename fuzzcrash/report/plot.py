"""A line chart as inline SVG. It holds no script and no style, so a page's security policy needs no exception."""

import html
import math
from collections.abc import Mapping, Sequence

from fuzzcrash.units import clock

Points = Sequence[tuple[float, float]]
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 420, 200, 62, 28, 28, 24
_COLOURS = ("#2f7ed8", "#d9730d", "#2e9e5b", "#8a8f98")


def _round_up(value: float) -> float:
    """The next number whose half is round too."""
    step = 10 ** max(0, math.floor(math.log10(max(value, 1))) - 1)
    return float(next(n * step for n in (2, 4, 6, 8, 10, 12, 16, 20, 30, 40, 50, 60, 80, 100) if n * step >= value))


def chart(title: str, series: Mapping[str, Points]) -> str:
    """Counts over seconds. Each line with a name gets it in a legend."""
    points = [point for line in series.values() for point in line]
    last, top = max([1.0, *(x for x, _ in points)]), _round_up(max([0.0, *(y for _, y in points)]))
    height = _HEIGHT + 16 * math.ceil(sum(map(bool, series)) / 2)

    def at(x: float, y: float) -> tuple[float, float]:
        across, up = _WIDTH - _LEFT - _RIGHT, _HEIGHT - _TOP - _BOTTOM
        return round(_LEFT + x / last * across, 1), round(_HEIGHT - _BOTTOM - y / top * up, 1)

    def text(x: float, y: float, words: str, anchor: str, more: str = "") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}"{more}>{html.escape(words)}</text>'

    parts = [text(_LEFT, 14, title, "start", ' font-weight="bold"')]
    for share in 0, 0.5, 1:
        x, y = at(last * share, top * share)
        parts.append(f'<path d="M{_LEFT} {y}H{_WIDTH - _RIGHT}" stroke="#8885"/>')
        parts += [
            text(_LEFT - 6, y + 4, f"{top * share:,.0f}", "end"),
            text(x, _HEIGHT - 6, clock(last * share), "middle"),
        ]
    for index, ((name, line), colour) in enumerate(zip(series.items(), _COLOURS, strict=False)):
        corners = " ".join("{},{}".format(*at(*point)) for point in line)
        parts.append(f'<polyline points="{corners}" fill="none" stroke="{colour}" stroke-width="2"/>')
        place = _LEFT + index % 2 * 170, _HEIGHT + 12 + index // 2 * 16
        parts += [text(*place, f"— {name}", "start", f' fill="{colour}"')] if name else []
    return (
        f'<svg viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" role="img" aria-label="{html.escape(title)}"'
        f' fill="currentColor" font-size="12" font-family="sans-serif">{"".join(parts)}</svg>'
    )
