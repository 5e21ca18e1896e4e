"""What a save records of the run that made it, for every trainer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any


class Engine(Enum):
    """The library that spread the save over ranks."""

    DEEPSPEED = "deepspeed"
    TORCH = "torch"
    """Or one that builds on torch's process groups, such as Megatron."""


@dataclass(frozen=True)
class RunState:
    """A field keeps its default where the files do not record it. Values may hold inert nodes."""

    engine: Engine | None = None
    step: int | None = None
    world_size: int = 0
    """As the engine counts it: DeepSpeed counts data-parallel ranks, and torch counts all ranks."""
    mesh: Mapping[str, int] = field(default_factory=dict)
    """How many ranks lie along each axis, under the trainer's name for it."""
    zero_stage: int = 0
    precision: str | None = None
    samples: int | None = None
    skipped_steps: int | None = None
    optimizer_step: int | None = None
    engine_version: str | None = None
    config: Any = field(default=None, repr=False)
    """The engine's settings."""
    groups: Sequence[Mapping[Any, Any]] = ()
    """Each parameter group's hyperparameters."""
    scheduler: Any = None
    loss_scale: float | None = None
    excludes_frozen: bool | None = None
    """Whether frozen parameters were left out of the save."""
    has_optimizer: bool = False
    """The files hold an optimizer's state that the table's tensors do not carry."""
    has_unread_masters: bool = False
    """The weights are the model's 16-bit ones, since the optimizer's fp32 masters have no names."""
    has_skipped_masters: bool = False
    """It was saved with masters, and the reader was asked for the model's own weights."""
    lost_settings: str | None = None
    """The file, lost or damaged, that had the arguments with which the trainer builds the model."""
    has_lost_weight_files: bool = False
    """Other ranks' copies stand in for the lost files here, but the trainer cannot load the save."""
    has_lost_only_optimizer: bool = False
    """All of `Checkpoint.problems` lie in the optimizer's files."""

    @property
    def is_deepspeed(self) -> bool:
        return self.engine is Engine.DEEPSPEED

    @property
    def is_torch(self) -> bool:
        return self.engine is Engine.TORCH

    @property
    def tensor_parallel(self) -> int:
        return self.mesh.get("tensor", 1)

    @property
    def pipeline_parallel(self) -> int:
        return self.mesh.get("pipeline", 1)

    @property
    def expert_parallel(self) -> int:
        return self.mesh.get("expert", 1)


def model_parallel_mesh(tensor: int, pipeline: int, expert: int) -> dict[str, int]:
    """The axes along which the model is really split."""
    sizes = {"tensor": tensor, "pipeline": pipeline, "expert": expert}
    return {axis: size for axis, size in sizes.items() if size > 1}
