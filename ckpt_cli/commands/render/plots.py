"""Curves as SVG, for the HTML page. `escaped` makes a checkpoint's text safe there."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from ckpt_cli.commands.document import Curve, Plot

_WIDTH, _HEIGHT = 300, 110
_MOST_POINTS = 600
_MOST_MARKED_POINTS = 40
_MOST_TICKS = 10
_FAINTEST = 0.12


def plot_html(plot: Plot, escaped: Callable[[str], str]) -> str:
    if plot.is_heat_map:
        return "\n".join(_heat_map(plot, escaped))
    figures = (
        f"<figure><figcaption>{escaped(curve.label)}</figcaption>{_line(curve, plot.axis)}</figure>"
        for curve in plot.curves
        if curve.finite
    )
    return "\n".join(['<div class="plots">', *figures, "</div>"])


def _line(curve: Curve, axis: str) -> str:
    curve = curve.thinned(_MOST_POINTS)
    low, high, first, last = min(curve.finite), max(curve.finite), min(curve.steps), max(curve.steps)
    left, right, top, bottom = 58, _WIDTH - 8, 8, _HEIGHT - 20
    path, marks, pen = [], [], "M"
    for step, value in zip(curve.steps, curve.values, strict=True):
        x = left + (right - left) * ((step - first) / (last - first) if last > first else 0.5)
        if value is not None and math.isfinite(value):
            y = bottom - (bottom - top) * ((value - low) / (high - low) if high > low else 0.5)
            path.append(f"{pen}{x:.1f} {y:.1f}")
            pen = "L"
            if len(curve.steps) <= _MOST_MARKED_POINTS:
                marks.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5"><title>{step:,}: {value:.6g}</title></circle>')
        elif value is not None:
            pen = "M"
            marks.append(f'<path class="gap" d="M{x:.1f} {top}V{bottom}"/>')
    labels = [(left - 4, top + 4, "end", f"{high:.4g}"), (left - 4, bottom, "end", f"{low:.4g}")]
    labels += [(left, _HEIGHT - 5, "start", f"{axis} {first:,}"), (right, _HEIGHT - 5, "end", f"{last:,}")]
    texts = "".join(f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>' for x, y, anchor, text in labels)
    frame = f'<path class="axis" d="M{left} {top}V{bottom}H{right}"/>'
    line = f'<path class="line" d="{"".join(path)}"/>'
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{frame}{texts}{line}{"".join(marks)}</svg>'


def _heat_map(plot: Plot, escaped: Callable[[str], str]) -> Iterator[str]:
    """On a logarithmic scale, since layers differ by orders of magnitude. Zero is left blank."""
    moved = [value for curve in plot.curves for value in curve.finite if value > 0] or [1.0]
    low, high = min(moved), max(moved)
    steps = plot.curves[0].steps if plot.curves else ()
    every = math.ceil(len(steps) / _MOST_TICKS) or 1

    def cell(step: int, value: float | None) -> str:
        if not value or not math.isfinite(value):
            return f'<td title="{step:,}: {"-" if value is None else value}"></td>'
        depth = math.log(value / low) / math.log(high / low) if high > low else 1.0
        opacity = _FAINTEST + (1 - _FAINTEST) * depth
        return f'<td title="{step:,}: {value:.3g}" class="hot" style="opacity:{opacity:.2f}"></td>'

    ticks = (f'<th colspan="{min(every, len(steps) - at)}">{steps[at]:,}</th>' for at in range(0, len(steps), every))
    yield f'<table class="heat"><colgroup><col class="names"><col span="{len(steps)}"></colgroup>'
    yield f"<tr><th>{plot.axis}</th>{''.join(ticks)}</tr>"
    for curve in plot.curves:
        yield f"<tr><td>{escaped(curve.label)}</td>{''.join(map(cell, curve.steps, curve.values))}</tr>"
    yield "</table>"
    yield f'<p class="quiet">{low:.2g} <span class="scale"></span> {high:.2g}. A blank cell did not move.</p>'
