"""Words and cells that several views share."""

from __future__ import annotations

import json
from typing import Any
from unicodedata import normalize

from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.formatting import shape_text
from ckpt_cli.core.layouts.registry import describe
from ckpt_cli.core.table.checkpoint import Checkpoint


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def step(count: int | None) -> str:
    return "" if count is None else f"{count:,}"


def shape(sizes: Shape | None) -> str:
    return "no shape" if sizes is None else shape_text(sizes)


def described(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.location} ({describe(checkpoint)})"


def before_and_after(a: Any, b: Any) -> list[str]:
    """A setting's values. Texts that would look the same, such as a space and a no-break space, are spelled out."""
    look_alike = normalize("NFKC", f"{a}") == normalize("NFKC", f"{b}")
    return [json.dumps(value, ensure_ascii=look_alike) for value in (a, b)]
