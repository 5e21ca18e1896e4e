"""The public functions that need no torch."""

from __future__ import annotations

from collections.abc import Sequence

from ckpt_cli.core import opening
from ckpt_cli.core.checkpoint import Checkpoint
from ckpt_cli.core.io.remote import location_of
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.opening import PathLike


def open_checkpoint(
    path: PathLike,
    tag: str | None = None,
    *,
    key: str | None = None,
    also: Sequence[PathLike] = (),
    tp_rules: PathLike | None = None,
    without_masters: bool = False,
) -> Checkpoint:
    """The table of any checkpoint that `ckpt` reads. Only headers and pickles are read, and no code is run."""
    rules = None if tp_rules is None else location_of(tp_rules)
    options = ReadOptions(tag, key, [location_of(folder) for folder in also], rules, without_masters)
    return opening.open_checkpoint(path, options)
