"""Shares as percentages."""

from __future__ import annotations


def share_text(share: float) -> str:
    """Only all is 100%, and only none is 0%: a gate must not look passed through rounding."""
    if share in (0, 1):
        return f"{share:.0%}"
    return "<0.1%" if share < 0.001 else ">99.9%" if share > 0.999 else f"{share:.1%}"
