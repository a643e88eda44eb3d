"""Draws the headline figures as SVG, from the output of `perf/run --json echo call` on stdin."""

import json
import math
import sys
from html import escape

# Each is a benchmark, what its rows' names end with, and a title.
PANELS = [
    ("echo", "", "1,000 × echo hello world, on 12 slots"),
    ("call", ", one call", "One Python call, there and back"),
]
WIDTH, LEFT, RIGHT, ROW = 760, 250, 670, 22


def shown(nanoseconds: float) -> str:
    units = [(1e9, "s"), (1e6, "ms"), (1e3, "µs"), (1, "ns")]
    scale, unit = next(it for it in units if nanoseconds >= it[0])
    return f"{nanoseconds / scale:.3g} {unit}"


def text(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {more}>{escape(words)}</text>'


def panel(title: str, medians: list[tuple[float, str]], top: int) -> list[str]:
    """A dot for each median, on a logarithmic axis."""
    low, high = math.floor(math.log10(medians[0][0])), math.floor(math.log10(medians[-1][0])) + 1
    bottom = top + ROW * len(medians) + 10

    def x_of(value: float) -> float:
        return LEFT + (RIGHT - LEFT) * (math.log10(value) - low) / (high - low)

    parts = [text(10, top, title, 'font-weight="bold"')]
    for value in (10.0**power for power in range(low, high + 1)):
        parts.append(f'<path d="M{x_of(value):.0f} {top + 8}V{bottom}" stroke="#ddd"/>')
        parts.append(text(x_of(value), bottom + 14, shown(value), 'text-anchor="middle" fill="#777"'))
    for row, (value, name) in enumerate(medians, 1):
        y, color = top + ROW * row, "#c2410c" if name.startswith("kaon") else "#64748b"
        parts.append(text(LEFT - 12, y + 4, name, 'text-anchor="end"'))
        parts.append(f'<circle cx="{x_of(value):.0f}" cy="{y}" r="5" fill="{color}"/>')
        parts.append(text(x_of(value) + 10, y + 4, shown(value)))
    return parts


def main() -> None:
    rows = {report["benchmark"]: report["rows"] for report in map(json.loads, sys.stdin)}
    parts, top = [], 22
    for benchmark, ending, title in PANELS:
        chosen = [row for row in rows.get(benchmark, []) if row["subject"].endswith(ending)]
        if not chosen:
            continue
        medians = sorted((row["p50"], row["subject"].removesuffix(ending)) for row in chosen)
        parts += panel(title, medians, top)
        top += ROW * len(medians) + 60
    size = f'width="{WIDTH}" height="{top - 22}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">')
    print(f'<rect {size} fill="white"/>', *parts, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
