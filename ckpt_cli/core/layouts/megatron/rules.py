"""How megatron-core's layers are cut over tensor-parallel ranks. The files do not record it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.layouts.megatron.records import EMBEDDING, OUTPUT_LAYER
from ckpt_cli.core.layouts.tensor_parallel.rules import (
    COLUMN_PARALLEL,
    GATED,
    REPLICATE,
    ROW_PARALLEL,
    Concatenate,
    MergeRule,
)
from ckpt_cli.core.layouts.tensor_parallel.slices import Slices

_FIRST_OF_MLP = re.compile(r"(.*\.linear_fc)1\.(?:weight|bias)(\d*)")
_DOWN = re.compile(r".*\.linear_(q|kv)_down_proj\.weight")
_LINEAR = re.compile(r".*\.self_attention\.(in_proj|conv1d)\.weight")
_RULES = (
    (re.compile(r"(.*\.)?(word_embeddings\.weight|linear_qkv\.(weight|bias))"), COLUMN_PARALLEL),
    (
        re.compile(r".*\.(linear_(q|q_up|kv_up)_proj\.weight|eh_proj\.weight|softmax_offset|A_log|dt_bias)"),
        COLUMN_PARALLEL,
    ),
    (re.compile(r".*\.(linear_proj|linear_fc2|self_attention\.out_proj)\.weight\d*"), ROW_PARALLEL),
    (re.compile(r".*\.(enorm|hnorm|out_norm|final_norm)\.weight"), REPLICATE),
    (re.compile(r".*\.linear_(proj|fc2)\.bias\d*|.*(layernorm\.|\.layer_norm_)(weight|bias)"), REPLICATE),
    (re.compile(r".*\.(position_embeddings\.weight|router\.(weight|bias|expert_bias)|gate_weight)"), REPLICATE),
)


def rules_for(slices: Slices, args: Mapping[Any, Any]) -> dict[str, MergeRule]:
    """A tensor of any other layer gets no rule, so that the user is asked for one."""
    return {name: rule for name in slices.tensors if (rule := _rule(name, slices, args))}


def _rule(name: str, slices: Slices, args: Mapping[Any, Any]) -> MergeRule | None:
    if first := _FIRST_OF_MLP.fullmatch(name):
        # A gated layer gives twice what the next one takes, and each rank has its part of the gate, then of the up.
        second = f"{first[1]}2.weight{first[2]}"
        taken = slices.total(second, -1) if second in slices.tensors else None
        return None if taken is None else {taken: COLUMN_PARALLEL, 2 * taken: GATED}.get(slices.total(name, 0))
    if name in (OUTPUT_LAYER, "output_layer.bias"):  # a reward model's head has the same name, and is not cut
        rows = slices.total(EMBEDDING, 0) if EMBEDDING in slices.tensors else integer(args.get("padded_vocab_size"))
        return COLUMN_PARALLEL if slices.total(name, 0) == rows else None
    if down := _DOWN.fullmatch(name):  # Transformer Engine's is whole on each rank, and megatron-core's own is cut
        rows = _sum_of(args, f"{down[1]}_lora_rank", *(["qk_pos_emb_head_dim"] if down[1] == "kv" else []))
        return {rows: COLUMN_PARALLEL, rows * len(slices.tensors[name]): REPLICATE}.get(slices.total(name, 0))
    if linear := _LINEAR.fullmatch(name):
        heads, keys, values = (
            _sum_of(args, "linear_num_value_heads"),
            *(_linear_size(args, each) for each in ("key", "value")),
        )
        parts = [keys, keys, values, values, heads, heads] if linear[1] == "in_proj" else [keys, keys, values]
        return MergeRule(Concatenate(0, parts)) if sum(parts) == slices.total(name, 0) else None
    return next((rule for pattern, rule in _RULES if pattern.fullmatch(name)), None)


def _sum_of(args: Mapping[Any, Any], *keys: str) -> int:
    return sum(integer(args.get(key)) or 0 for key in keys)


def _linear_size(args: Mapping[Any, Any], part: str) -> int:
    return _sum_of(args, f"linear_num_{part}_heads") * _sum_of(args, f"linear_{part}_head_dim")
