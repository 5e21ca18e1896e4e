"""What a caller may choose when opening a checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ckpt_cli.core.io.location import Location


@dataclass(frozen=True)
class ReadOptions:
    tag: str | None = None
    key: str | None = None
    """The dotted path of the weights inside a nested file."""
    also: Sequence[Location] = ()
    """Further folders that hold files of the same tag, from nodes that saved to their own disks."""
    tp_rules: Location | None = None
    without_masters: bool = False
    """Take the model file's own weights, usually 16-bit, and do not open the optimizer's shards."""
    merge_tensor_parallel: bool = True
    """False keeps each tensor-parallel rank's slices apart, as `name@tp0`, which needs no rules."""
    thorough: bool = False
    """Also open the files that only a resume needs."""
