"""What both formats save beside the model."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum
from typing import Any

from ckpt_cli.core.containers.nodes import Instance
from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.table.run import Engine, RunState, model_parallel_mesh

FRAMEWORK = "megatron"
EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT_LAYER = "output_layer.weight"
FINAL_NORM = "decoder.final_layernorm.weight"
TABLES = (EMBEDDING, OUTPUT_LAYER)
_OWN_WEIGHTS = "The weights are the model's own, and not the fp32 masters"
_AXES = ("tensor", "pipeline", "expert")


def arguments_in(saved: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Megatron-LM's flags. Programs that use only megatron-core save none."""
    args = saved.get("args")
    return args.attributes if isinstance(args, Instance) else args if isinstance(args, dict) else {}


def parallel_size(args: Mapping[Any, Any], axis: str) -> int:
    return integer(args.get(f"{axis}_model_parallel_size")) or 1


class WeightSource(Enum):
    """Which weights a 16-bit run gives, and why. Each value is the note that says so."""

    MASTERS = "The weights are the optimizer's fp32 masters."
    MASTERS_NOT_ASKED_FOR = f"{_OWN_WEIGHTS}: they were not asked for."
    MASTERS_NOT_SAVED = f"{_OWN_WEIGHTS}: no optimizer was saved."
    MASTERS_UNNAMED = f"{_OWN_WEIGHTS}: the optimizer saved them without names."
    MASTERS_APART = f"{_OWN_WEIGHTS}: those are in the optimizer's folder, in Megatron's own form."
    MASTERS_DAMAGED = f"{_OWN_WEIGHTS}: the optimizer's folder is damaged."

    @classmethod
    def without_masters(cls, options: ReadOptions, has_optimizer: bool) -> WeightSource:
        if options.without_masters:
            return cls.MASTERS_NOT_ASKED_FOR
        return cls.MASTERS_UNNAMED if has_optimizer else cls.MASTERS_NOT_SAVED


def run_state(saved: Mapping[Any, Any], has_optimizer: bool, weights: WeightSource | None) -> RunState:
    args = arguments_in(saved)
    return RunState(
        Engine.TORCH,
        step=integer(saved.get("iteration")),
        world_size=integer(args.get("world_size")) or 0,
        mesh=model_parallel_mesh(*(parallel_size(args, axis) for axis in _AXES)),
        has_optimizer=has_optimizer,
        has_skipped_masters=has_optimizer and weights is WeightSource.MASTERS_NOT_ASKED_FOR,
        has_unread_masters=weights is WeightSource.MASTERS_UNNAMED,
    )
