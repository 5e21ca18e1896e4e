"""`--quantize fp8-block` and `fp8-channel`: the table of codes and scales, and the config that describes it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ckpt_cli.core import hints
from ckpt_cli.core.data.decoded import BlockGrid, ScaledCodes
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.errors import Problem, UnsupportedError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import shape_text
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.names import EMBEDDING
from ckpt_cli.core.quantization.families import LAYERS, weights_pattern
from ckpt_cli.core.table import cutting
from ckpt_cli.core.table.checkpoint import Checkpoint, Entry, Quantization, Tensor, amended
from ckpt_cli.core.table.schemes import Scheme

if TYPE_CHECKING:
    from ckpt_cli.core.data.encoded import Fp8Matrix

_SCALE_LEAVES = {Scheme.FP8_BLOCK: "weight_scale_inv", Scheme.FP8_CHANNEL: "weight_scale"}
_BLOCK = 128
_STACKED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass(frozen=True)
class Fp8Model:
    table: Checkpoint
    settings: dict[str, Any]
    """Its `quantization_config`."""
    matrices: Sequence[Fp8Matrix]
    """Each knows its rounding error once it has been written."""


def in_fp8(table: Checkpoint, config: ModelConfig, scheme: Scheme) -> Fp8Model:
    """`table` has the names that `save_pretrained` writes."""
    from ckpt_cli.core.data.encoded import Fp8Codes, Fp8Matrix, Fp8Scales  # numpy is slow to import

    if config.model_type == "qwen3_5_moe":
        table = _with_experts_apart(table)
    chosen, leaf = _chosen(table, config), _SCALE_LEAVES[scheme]
    entries: dict[str, Entry] = {}
    matrices = []
    for name, entry in table.entries.items():
        if (weight := chosen.get(name)) is None:
            entries[name] = entry
            continue
        grid = _grid(weight.shape[0], weight.shape[1], scheme)
        matrices.append(matrix := Fp8Matrix(weight.data, grid))
        shape = grid.bands, grid.blocks_in_band
        scales = Tensor(shape, Fp8Scales(matrix), quantization=Quantization(scheme, is_codes=False))
        entries[name] = Tensor(weight.shape, Fp8Codes(matrix), quantization=Quantization(scheme, True, {leaf: scales}))
        entries[name.removesuffix("weight") + leaf] = scales
    problems = list(_ragged(chosen, table, config)) if scheme is Scheme.FP8_BLOCK else []
    return Fp8Model(amended(table, entries, warnings=problems), _settings(scheme, _skipped(table, chosen)), matrices)


def round_trip(data: Data, rows: int, columns: int, scheme: Scheme) -> Data:
    """What these matrices would load as."""
    from ckpt_cli.core.data.encoded import Fp8Codes, Fp8Matrix, Fp8Scales

    matrix = Fp8Matrix(data, _grid(rows, columns, scheme))
    return ScaledCodes(Fp8Codes(matrix), Fp8Scales(matrix), matrix.grid)


def _grid(rows: int, columns: int, scheme: Scheme) -> BlockGrid:
    return (
        BlockGrid(rows, columns, _BLOCK, _BLOCK) if scheme is Scheme.FP8_BLOCK else BlockGrid(rows, columns, 1, columns)
    )


def _with_experts_apart(table: Checkpoint) -> Checkpoint:
    """The 16-bit releases of this model stack their experts. In FP8, loaders take one matrix for each."""
    entries: dict[str, Entry] = {}
    for name, entry in table.entries.items():
        module, _, leaf = name.rpartition(".")
        parts = _STACKED_EXPERTS.get(leaf) if module.endswith(".experts") else None
        if parts is None or not isinstance(entry, Tensor) or len(entry.shape) != 3 or entry.shape[1] % len(parts):
            entries[name] = entry
            continue
        for index, expert in enumerate(cutting.unstack(entry, 0)):
            for part, matrix in zip(parts, cutting.chunk(expert, 0, len(parts)), strict=True):
                entries[f"{module}.{index}.{part}.weight"] = matrix
    return amended(table, entries)


def _chosen(table: Checkpoint, config: ModelConfig) -> dict[str, Tensor]:
    if config.model_type is None or config.model_type not in LAYERS:
        message = f"is for '{config.model_type}', and which of its layers the servers take in FP8 is not known"
        hint = f"Leave out --quantize; vLLM can quantize a model as it loads it. Known are {', '.join(sorted(LAYERS))}."
        raise UnsupportedError("model-family", message, config.location, hint)
    pattern = weights_pattern(config.model_type)
    chosen = {name: tensor for name, tensor in table.tensors.items() if pattern.fullmatch(name)}
    # A loader takes all of a layer's experts to be quantized, whatever the config skips.
    odd = [name for name in table.tensors if ".experts." in name and name not in chosen]
    odd += [name for name, each in chosen.items() if not (each.holds_numbers and each.numel and len(each.shape) == 2)]
    if odd or not chosen:
        message = f"does not have the linear layers of a '{config.model_type}': {folded_text(odd or table.tensors, 3)}"
        raise UnsupportedError("model-family", message, table.location, "Export it without --quantize first.")
    return chosen


def _skipped(table: Checkpoint, chosen: dict[str, Tensor]) -> list[str]:
    """Each by its full name, since vLLM matches exactly. A tied head is a module too, though it is not saved."""
    matrices = (name for name, each in table.tensors.items() if len(each.shape) > 1 and name.endswith(".weight"))
    modules = (name.removesuffix(".weight") for name in matrices if name not in chosen and not EMBEDDING.search(name))
    return list(dict.fromkeys(["lm_head", *modules]))


def _ragged(chosen: dict[str, Tensor], table: Checkpoint, config: ModelConfig) -> Iterator[Problem]:
    """vLLM needs whole blocks in fused layers, experts and inputs. transformers misreads any others on a CPU."""
    names = [name for name, each in chosen.items() if any(size % _BLOCK for size in _sizes(name, each, config))]
    if names:
        message = (
            f"has layers that do not divide into blocks of {_BLOCK}, which servers refuse or misread: "
            f"{folded_text(names, 3)}. {names[0]} is {shape_text(chosen[names[0]].shape)}"
        )
        hint = f"{hints.arguments('--quantize', Scheme.FP8_CHANNEL.value)} takes any size."
        yield Problem("block-size", message, str(table.location), hint, tuple(names))


def _sizes(name: str, weight: Tensor, config: ModelConfig) -> Sequence[int]:
    """With those of the parts of a weight that is saved fused."""
    rows, columns = weight.shape
    if name.endswith("gate_up_proj.weight"):
        return rows, rows // 2, columns
    if name.endswith("qkv_proj.weight"):
        heads, key_heads = (config.settings.get(key) for key in ("num_attention_heads", "num_key_value_heads"))
        if not (type(heads) is type(key_heads) is int and heads > 0 < key_heads):
            heads = key_heads = 1
        head = rows // (heads + 2 * key_heads)
        return rows, heads * head, key_heads * head, columns
    return rows, columns


def _settings(scheme: Scheme, skipped: list[str]) -> dict[str, Any]:
    if scheme is Scheme.FP8_BLOCK:
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [_BLOCK, _BLOCK],
            "modules_to_not_convert": skipped,
        }
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": {**fp8, "strategy": "channel", "dynamic": False},
        "input_activations": {**fp8, "strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": skipped,
    }
