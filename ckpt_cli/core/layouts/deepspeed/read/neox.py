"""How GPT-NeoX splits its layers. It records no rules, but saves the run's configs in the tag."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.deepspeed.read.records import ModelFile
from ckpt_cli.core.layouts.tensor_parallel.rules import (
    COLUMN_PARALLEL,
    GATED,
    REPLICATE,
    ROW_PARALLEL,
    Combine,
    Concatenate,
    MergeRule,
    Undecided,
)
from ckpt_cli.core.layouts.tensor_parallel.rules_file import UserRules
from ckpt_cli.core.layouts.tensor_parallel.slices import Slices

_OWN_ARGS = {"hidden_size", "make_vocab_size_divisible_by", "padded_vocab_size", "model_parallel_size"}
_LAYER = re.compile(r"(?:(?:sequential\.)?[0-9]+|tied_modules\.embed)\.(.*)")
_SUM = MergeRule(Combine("sum"))
_NORMS = ("input_layernorm", "post_attention_layernorm", "norm")
# `dense_h_to_4h`, `dense_4h_to_h` and `w1` to `w3` are the MLP's names until September 2024.
_MLP_OUTPUTS = {"mlp.linear1": "mlp.linear2", "mlp.dense_h_to_4h": "mlp.dense_4h_to_h"}
_ROW_LAYERS = ("attention.dense", "mlp.w2", *_MLP_OUTPUTS.values())
_FIXED = {
    **dict.fromkeys(("word_embeddings.weight", "mlp.w1.weight", "mlp.w3.weight"), COLUMN_PARALLEL),
    "attention.alibi_embed.slopes": COLUMN_PARALLEL,
    **{f"{layer}.weight": ROW_PARALLEL for layer in (*_ROW_LAYERS, "rm_linear")},
    **{f"{norm}.{leaf}": REPLICATE for norm in _NORMS for leaf in ("weight", "bias", "scale", "offset", "g")},
    **dict.fromkeys(("position_embeddings.weight", "position_embeddings.inv_freq"), REPLICATE),
    "attention.rotary_emb.inv_freq": REPLICATE,
}
_CONFIG_NBYTES = 1 << 20  # the parser is slow
# GPT-NeoX reads YAML 1.1, where these words are booleans too.
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def wrote(model: ModelFile) -> bool:
    args = model.saved.get("args")
    return isinstance(args, dict) and args.keys() >= _OWN_ARGS


def rules(slices: Slices, model: ModelFile, user: UserRules) -> tuple[dict[str, MergeRule | Undecided], list[str]]:
    """The rules, and a note that says which were used."""
    args = model.saved["args"]
    bias, reason = _row_bias(slices.folder / "configs", args)
    known = {}
    for name in slices.tensors:
        if (match := _LAYER.fullmatch(name)) and not user.rule_for(name):
            is_row_bias = match[1].removesuffix(".bias") in _ROW_LAYERS
            if rule := bias if is_row_bias else _FIXED.get(match[1]) or _by_shape(name, match[1], slices, args):
                known[name] = rule
    note = "Merged the tensor-parallel slices by GPT-NeoX's rules"
    note += ", where --tp-rules gave none." if any(map(user.rule_for, slices.tensors)) else "."
    if any(name.removesuffix(".bias").endswith(_ROW_LAYERS) for name in known):
        note += f" Row-parallel biases are {'summed' if bias == _SUM else 'taken once'}, as {reason}."
    if GATED in known.values():
        note += " The MLP is gated, so its two halves are joined separately."
    return known, [note] if known else []


def _by_shape(name: str, key: str, slices: Slices, args: dict[str, Any]) -> MergeRule | Undecided | None:
    """`key` is the name within its layer. Shapes tell these apart more surely than configs, whose defaults moved."""
    prefix, layer = name.removesuffix(key), key.rpartition(".")[0]
    held, hidden = slices.tensors[name], args["hidden_size"]
    if not held[0].shape:
        return None
    if key == "final_linear.weight":  # `output_layer_parallelism` was once "row" by default
        return COLUMN_PARALLEL if held[0].shape[-1] == hidden else ROW_PARALLEL
    if layer in _MLP_OUTPUTS and (output := f"{prefix}{_MLP_OUTPUTS[layer]}.weight") in slices.tensors:
        inner = slices.total(output, -1)
        return {inner: COLUMN_PARALLEL, 2 * inner: GATED}.get(slices.total(name, 0))
    if layer == "attention.query_key_value":
        total = slices.total(name, 0)
        if total == 3 * hidden:
            return COLUMN_PARALLEL
        grouped = MergeRule(Concatenate(0, [hidden, (total - hidden) // 2, (total - hidden) // 2]))
        choices = {"`gqa_project` splits the whole output": grouped, "it first reshapes by head": COLUMN_PARALLEL}
        return Undecided("GPT-NeoX has had two layouts for num_kv_heads, and records neither", choices)
    if layer == "attention.qk_layernorm":
        return Undecided("each rank normalises over its own heads, so no merged model computes quite the same")
    return None


def _row_bias(folder: Location, args: dict[str, Any]) -> tuple[MergeRule | Undecided, str]:
    """With gpt_j_residual each rank adds its bias before the ranks' outputs are summed. Without, after."""

    def undecided(reason: str) -> tuple[Undecided, str]:
        return Undecided(reason, {"gpt_j_residual is on": _SUM, "it is off": REPLICATE}), reason

    try:
        settings = _settings(folder)
    except ValueError as error:
        return undecided(str(error))
    if any(settings.get(key, str(args[key])) != str(args[key]) for key in ("hidden_size", "model_parallel_size")):
        return undecided("the tag's configs are of another model")
    if _BOOLEANS.get(settings.get("te_rowparallel", "false")) is not False:
        return undecided("Transformer Engine's layers add their biases themselves")
    is_on = _BOOLEANS.get(settings.get("gpt_j_residual", "false"))
    if is_on is None:
        return undecided("gpt_j_residual is neither true nor false in the tag's configs")
    return _SUM if is_on else REPLICATE, f"gpt_j_residual is {'on' if is_on else 'off'} in the tag's configs"


def _settings(folder: Location) -> dict[str, str]:
    """The top-level values of all the configs, as text. Raises ValueError, with the reason, if any may be amiss.

    They look like JSON but are YAML, and may repeat a key, so the parser's nodes are read and nothing is built.
    """
    from ruamel.yaml import YAML, MappingNode, ScalarNode
    from ruamel.yaml.error import YAMLError

    listing = folder.listing() if folder.is_folder() else {}
    names = [name for name, listed in listing.items() if not (listed.is_folder or name.startswith("."))]
    if not names:
        raise ValueError("the tag has no configs")
    settings: dict[str, str] = {}
    for name in names:
        root = None
        if listing[name].nbytes <= _CONFIG_NBYTES:
            with suppress(YAMLError, RecursionError):
                root = YAML(typ="safe", pure=True).compose((folder / name).read_whole())
        if not isinstance(root, MappingNode) or any(key.value == "<<" for key, _ in root.value):
            raise ValueError(f"the config {name!a} cannot be read")
        own = {
            key.value.replace("-", "_"): value.value.lower() if isinstance(value, ScalarNode) else ""
            for key, value in root.value
            if isinstance(key, ScalarNode)
        }
        if any(settings.setdefault(key, value) != value for key, value in own.items()):
            raise ValueError("the tag's configs contradict each other")
    return settings
