"""Small models with random values, as a training run holds them and as `save_pretrained` writes them."""

from __future__ import annotations

import copy
import re
import shutil
from pathlib import Path
from unittest import mock

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import Chunk

from hub_names.models import default_configs, on_meta, sub_configs, with_few_layers

_MOST_PARAMETERS = 10_000_000
_ATTEMPTS = ((3, False, 1), (3, True, 1), (100, False, 1), (2, None, 1), (3, False, 2), (3, False, 4))
# The first pattern that has a field gives its greatest value. They differ, so that a wrong axis shows in a shape.
_CEILINGS = [
    (re.compile(pattern), most)
    for pattern, most in (
        (r"(pad|bos|eos|sep|cls|mask|start)_token_id|pad(ding)?_i(n)?de?x", 1),
        (r"per_tok|top_?k|moe_k$|^n_group$|first_k_dense", 1),
        (r"key_value_heads|kv_heads", 2),
        (r"heads?$|experts$|groups$|ngram_parts", 4),
        (r"vocab|codebook_size", 100),
        (r"head_dim|head_size|d_kv|rank$", 8),
        (r"intermediate|ffn|d_ff|mlp_dim|inner|feed_?forward", 24),
        (r"(?<!image_)(?<!patch_)sizes?$|dims?$|channels?$|width|d_model|embd|positions?|embeddings$|filters", 32),
    )
]


def _cuts_qkv_evenly(model_type: str) -> bool:
    """transformers cannot load such a model's file if it has fewer key heads than query heads."""
    return any(
        isinstance(operation, Chunk)
        for rule in get_checkpoint_conversion_mapping(model_type) or ()
        if any("k_proj" in pattern for pattern in rule.target_patterns)
        for operation in getattr(rule, "operations", ())
    )


def _narrowed(config: PreTrainedConfig, keep_heads: bool, factor: int, is_qkv_even: bool = False) -> PreTrainedConfig:
    """Some rotary embeddings need heads of the default width, and a model that halves its channels needs more."""
    fields = vars(config)
    heads, width = fields.get("num_attention_heads"), fields.get("hidden_size")
    is_qkv_even = is_qkv_even or _cuts_qkv_evenly(config.model_type)
    keeps_kv_heads = is_qkv_even and heads is not None and fields.get("num_key_value_heads") == heads
    kept = {}
    if keep_heads and type(heads) is int and type(width) is int:
        kept = {"hidden_size": 2 * (width // heads), "num_attention_heads": 2}
        kept |= {key: value for key, value in fields.items() if "head_dim" in key}
    for key, value in fields.items():
        most = next((most * factor for pattern, most in _CEILINGS if pattern.search(key)), None)
        if most is not None and type(value) is int:
            fields[key] = min(value, most)
        elif most is not None and isinstance(value, list | tuple) and all(type(each) is int for each in value):
            fields[key] = [min(each, most) for each in value]
    fields.update(kept)
    if keeps_kv_heads:
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    for each in sub_configs(config).values():
        _narrowed(each, keep_heads, factor, is_qkv_even)
    return config


def small_model(model_class: type[PreTrainedModel]) -> PreTrainedModel | None:
    """On the meta device. None if no config that is tried gives a small one."""
    for config in default_configs(model_class.config_class):
        for most_layers, keep_heads, factor in _ATTEMPTS:
            small = with_few_layers(copy.deepcopy(config), most_layers)
            model = on_meta(model_class, small if keep_heads is None else _narrowed(small, keep_heads, factor))
            tensors = list(model.state_dict().values()) if model is not None else []
            is_hollow = sum(each.shape == (0,) for each in tensors) > 1
            if not is_hollow and 0 < sum(each.numel() for each in tensors) < _MOST_PARAMETERS:
                return model
    return None


def randomize(model: torch.nn.Module) -> None:
    """Gives every tensor new values, norms and buffers too, and keeps the ties."""
    made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for module in model.modules():
        for holder in (module._parameters, module._buffers):
            for name, old in holder.items():
                if old is None or name in module._non_persistent_buffers_set:
                    continue
                if id(old) not in made:
                    new = torch.rand(old.shape) if old.is_floating_point() else torch.randint(2, old.shape)
                    new = new.to(old.dtype)
                    made[id(old)] = old, torch.nn.Parameter(new, False) if holder is module._parameters else new
                holder[name] = made[id(old)][1]


def write_case(model: PreTrainedModel, folder: Path) -> None:
    """`base` is the model before training, `run` its state dict after, and `saved` what an export must equal."""
    for name in ("base", "saved"):
        randomize(model)
        # Sizes that were cut down one by one need not agree, since the model is never run.
        with mock.patch.object(type(model.config), "validate"):
            model.save_pretrained(folder / name)
    (folder / "run").mkdir()
    shutil.copy(folder / "saved/config.json", folder / "run")
    torch.save(model.state_dict(), folder / "run/pytorch_model.bin")
