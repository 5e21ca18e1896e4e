"""What both formats save beside the model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckpt_cli.core.containers.nodes import Instance
from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.table.checkpoint import Job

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


def job_of(saved: Mapping[Any, Any], has_optimizer: bool, note: str | None) -> Job:
    """`note` says which weights were taken."""
    args = arguments_in(saved)
    mesh = {axis: size for axis in _AXES if (size := parallel_size(args, axis)) > 1}
    step, world_size = integer(saved.get("iteration")), integer(args.get("world_size"))
    return Job(step, world_size, mesh, has_optimizer, has_unread_masters=note == MASTERS_UNNAMED)
