"""How megatron-core's layers are cut over tensor-parallel ranks. The files do not record it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.layouts.megatron.records import EMBEDDING, OUTPUT_LAYER
from ckpt_cli.core.layouts.tensor_parallel.rules import COLUMN_PARALLEL, GATED, REPLICATE, ROW_PARALLEL, MergeRule
from ckpt_cli.core.layouts.tensor_parallel.slices import Slices

_FIRST_OF_MLP = re.compile(r"(.*\.linear_fc)1\.(?:weight|bias)(\d*)")
_RULES = (
    (re.compile(r"(.*\.)?(word_embeddings\.weight|linear_qkv\.(weight|bias))"), COLUMN_PARALLEL),
    (re.compile(r".*\.linear_(proj|fc2)\.weight\d*"), ROW_PARALLEL),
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
    return next((rule for pattern, rule in _RULES if pattern.fullmatch(name)), None)
