"""The public functions that need no torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ckpt_cli.core.checkpoint import Checkpoint
from ckpt_cli.core.io.remote import location_of
from ckpt_cli.core.keys import KeyRules
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.runs import opening
from ckpt_cli.core.runs.opening import PathLike

if TYPE_CHECKING:
    from ckpt_cli.core.operations.diff.report import ArgumentsDiff, StateDiff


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


def diff(
    a: PathLike | Checkpoint,
    b: PathLike | Checkpoint,
    *,
    tag_a: str | None = None,
    tag_b: str | None = None,
    atol: float = 0.0,
    rtol: float = 0.0,
    keys_only: bool = False,
    ignore_dtype: bool = False,
    auto_rename: bool = False,
    optimizer: bool = False,
    metadata: bool = False,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    strip_prefix: Sequence[str] = (),
    rename: Sequence[str] = (),
) -> StateDiff | ArgumentsDiff:
    """Compare two checkpoints, or two argument files, as `ckpt diff-state` does. See `.equal` and `.verdict`."""
    from ckpt_cli.core.operations.diff import operation  # numpy is slow to import
    from ckpt_cli.core.operations.diff.numbers import Tolerance
    from ckpt_cli.core.operations.diff.report import Strictness

    rules = ([each] if isinstance(each, str) else each for each in (include, exclude, strip_prefix, rename))
    options = operation.DiffOptions(
        ReadOptions(tag_a),
        ReadOptions(tag_b),
        KeyRules(*rules),
        Strictness(Tolerance(atol, rtol), keys_only, ignore_dtype, auto_rename),
        optimizer=optimizer,
        metadata=metadata,
    )
    return operation.diff(a, b, options)
