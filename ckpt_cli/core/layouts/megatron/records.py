"""What both formats save beside the model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckpt_cli.core.containers.nodes import Instance
from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.table.run import Engine, RunState, model_parallel_mesh

FRAMEWORK = "megatron"
EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT_LAYER = "output_layer.weight"
MASTERS_USED = "The weights are the optimizer's fp32 masters."
_AXES = ("tensor", "pipeline", "expert")


def arguments_in(saved: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Megatron-LM's flags. Programs that use only megatron-core save none."""
    args = saved.get("args")
    return args.attributes if isinstance(args, Instance) else args if isinstance(args, dict) else {}


def parallel_size(args: Mapping[Any, Any], axis: str) -> int:
    return integer(args.get(f"{axis}_model_parallel_size")) or 1


def own_weights_used(reason: str) -> str:
    return f"The weights are the model's own, and not the fp32 masters: {reason}."


MASTERS_UNNAMED = own_weights_used("the optimizer saved them without names")


def run_state(saved: Mapping[Any, Any], has_optimizer: bool, note: str | None) -> RunState:
    """`note` says which weights were taken."""
    args = arguments_in(saved)
    return RunState(
        Engine.TORCH,
        step=integer(saved.get("iteration")),
        world_size=integer(args.get("world_size")) or 0,
        mesh=model_parallel_mesh(*(parallel_size(args, axis) for axis in _AXES)),
        has_optimizer=has_optimizer,
        has_unread_masters=note == MASTERS_UNNAMED,
    )
