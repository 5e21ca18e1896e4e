"""What a caller may choose when opening a checkpoint, or resizing one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ckpt_cli.core import limits
from ckpt_cli.core.errors import CkptError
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
    as_optimizer: bool = False
    """Take a file that holds only an optimizer's state, whose tensors are then the entries."""
    without_averages: bool = False
    """Take the weights that the optimizer steps, even where the trainer's own loader takes their average."""
    optimizer_folder: Location | None = None
    """Where the trainer saved the optimizer, if not with the weights."""
    for_resume: bool = False
    """What is lost is damage, even if the weights alone could be had."""
    adapter: str | None = None
    """Which one, of a save that has a file for each of its PEFT adapters."""


FOR_RESUME = ReadOptions(merge_tensor_parallel=False, thorough=True, without_averages=True, for_resume=True)


@dataclass(frozen=True)
class ResizeOptions:
    """The settings of the run that will resume. None means as the source, or its saved config, has it."""

    world_size: int | None = None
    """The data-parallel size."""
    stage: int | None = None
    sub_group_size: int | None = None
    round_robin: bool | None = None

    def __post_init__(self) -> None:
        if self.world_size is not None and not 1 <= self.world_size <= limits.RANK_COUNT:
            raise CkptError("usage", f"the world size must be from 1 to {limits.RANK_COUNT:,}, not {self.world_size}")
        if self.stage not in (None, 0, 1, 2, 3):
            raise CkptError("usage", f"the stage must be 1, 2 or 3, not {self.stage}")
        if self.sub_group_size is not None and self.sub_group_size < 1:
            raise CkptError("usage", f"the sub-group size must be at least 1, not {self.sub_group_size}")
