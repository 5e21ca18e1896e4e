"""Words and cells that several views share."""

from __future__ import annotations


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"
