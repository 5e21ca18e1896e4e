"""Words and cells that several views share."""

from __future__ import annotations

from ckpt_cli.core.checkpoint import Checkpoint
from ckpt_cli.core.formatting import counted

_LAYOUTS = {
    "bf16-optimizer": "BF16_Optimizer",
    "universal": "universal checkpoint",
    "dcp": "torch.distributed.checkpoint",
    "torch": "torch file",
    "safetensors": "safetensors file",
    "sharded": "sharded weights",
}


def describe(checkpoint: Checkpoint) -> str:
    """A few words on what kind of checkpoint this is."""
    training = checkpoint.training
    if training is None:
        return _LAYOUTS[checkpoint.layout]
    stage = f"ZeRO stage {training.zero_stage}" if training.zero_stage else "DeepSpeed without ZeRO"
    parts = [_LAYOUTS.get(checkpoint.layout, stage), counted(training.world_size, "rank")]
    sizes = {
        "tensor": training.tensor_parallel,
        "pipeline": training.pipeline_parallel,
        "expert": training.expert_parallel,
    }
    parts += [f"{kind} parallel {size}" for kind, size in sizes.items() if size > 1]
    return ", ".join(parts if training.global_steps is None else [*parts, f"step {training.global_steps:,}"])


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"
