"""Every layout that is read. Nothing else in the core names one."""

from __future__ import annotations

from collections.abc import Collection

from ckpt_cli.core.checkpoint import Checkpoint
from ckpt_cli.core.formatting import counted
from ckpt_cli.core.layouts.dcp import Dcp
from ckpt_cli.core.layouts.deepspeed.layout import DeepSpeed
from ckpt_cli.core.layouts.files import Files
from ckpt_cli.core.layouts.layout import Layout

TAGS = DeepSpeed()
"""What a folder that `latest` names is taken for, even if it is empty."""
FILES = Files()
"""What a file is taken for when no layout owns it."""

LAYOUTS: list[Layout] = [
    TAGS,
    Dcp(),
    FILES,
]


def layout_in(names: Collection[str]) -> Layout | None:
    """The layout of a folder that holds files of these names."""
    return next((layout for layout in LAYOUTS if layout.holds(names)), None)


def layout_of(checkpoint: Checkpoint) -> Layout:
    """A table that was made in memory counts as a plain file's."""
    return next((layout for layout in LAYOUTS if checkpoint.layout in layout.titles), FILES)


def describe(checkpoint: Checkpoint) -> str:
    """A few words on what kind of checkpoint this is."""
    parts, training = [layout_of(checkpoint).titles.get(checkpoint.layout, checkpoint.layout)], checkpoint.training
    if training is not None:
        sizes = (training.tensor_parallel, training.pipeline_parallel, training.expert_parallel)
        parts.append(counted(training.world_size, "rank"))
        kinds = zip(("tensor", "pipeline", "expert"), sizes, strict=True)
        parts += [f"{kind} parallel {size}" for kind, size in kinds if size > 1]
        parts += [] if training.global_steps is None else [f"step {training.global_steps:,}"]
    return ", ".join(parts)
