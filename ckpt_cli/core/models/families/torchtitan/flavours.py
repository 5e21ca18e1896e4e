"""The settings of torchtitan's stock models that no shape shows, as a config has them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ckpt_cli.core.models.families.decoders import HIDDEN, LAYERS, Decoder, Settings
from ckpt_cli.core.models.families.mixtures import CHOSEN


@dataclass(frozen=True)
class Flavour:
    name: str
    settings: Settings
    """`factor` and `mscale` are those of its RoPE's scaling. `scoring_func` is how its routers score."""
    in_0_4: Settings = field(default_factory=dict)
    """What that release changes."""


_LLAMA = {"rope_theta": 5e5, "rms_norm_eps": 1e-5}
_QWEN3 = {"rope_theta": 1e6, "rms_norm_eps": 1e-6}
_QWEN3_MOE = {**_QWEN3, CHOSEN: 8}
_DEEPSEEK = {"rope_theta": 1e4, "rms_norm_eps": 1e-5, "scoring_func": "softmax", "norm_topk_prob": False}
_SMALL = {**_DEEPSEEK, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0, "mscale": 0.7}
_SIGMOID = {"scoring_func": "sigmoid", "norm_topk_prob": True}
_EPSILON = {"rms_norm_eps": 1e-6}

# By type, vocabulary, width and depth.
_FLAVOURS: Mapping[tuple[str, int, int, int], Flavour] = {
    ("llama", 2048, 256, 6): Flavour("debugmodel", _LLAMA),
    ("llama", 128256, 2048, 16): Flavour("1B", _LLAMA, {"factor": 32.0}),
    ("llama", 128256, 3072, 28): Flavour("3B", _LLAMA, {"factor": 32.0}),
    ("llama", 128256, 4096, 32): Flavour("8B", _LLAMA),
    ("llama", 128256, 8192, 80): Flavour("70B", _LLAMA),
    ("llama", 128256, 16384, 126): Flavour("405B", _LLAMA),
    ("qwen3", 2048, 256, 8): Flavour("debugmodel", _QWEN3),
    ("qwen3", 151936, 1024, 28): Flavour("0.6B", _QWEN3),
    ("qwen3", 151936, 2048, 28): Flavour("1.7B", _QWEN3),
    ("qwen3", 151936, 2560, 36): Flavour("4B", _QWEN3),
    ("qwen3", 151936, 4096, 36): Flavour("8B", _QWEN3),
    ("qwen3", 151936, 5120, 40): Flavour("14B", _QWEN3),
    ("qwen3", 151936, 5120, 64): Flavour("32B", _QWEN3),
    ("qwen3_moe", 2048, 256, 8): Flavour("debugmodel_moe", _QWEN3_MOE),
    ("qwen3_moe", 151936, 2048, 48): Flavour("30B-A3B", _QWEN3_MOE),
    ("qwen3_moe", 151936, 4096, 94): Flavour("235B-A22B", {**_QWEN3_MOE, "rope_theta": 5e6}),
    ("deepseek_v3", 2048, 256, 6): Flavour("debugmodel", {**_SMALL, CHOSEN: 3}, _SIGMOID | _EPSILON),
    ("deepseek_v3", 102400, 2048, 27): Flavour("16B", {**_SMALL, CHOSEN: 6}, _SIGMOID | _EPSILON),
    ("deepseek_v3", 102400, 5120, 60): Flavour(
        "236B", {**_DEEPSEEK, CHOSEN: 6, "n_group": 8, "topk_group": 3, "routed_scaling_factor": 16.0}, _EPSILON
    ),
    ("deepseek_v3", 129280, 7168, 61): Flavour(
        "671B",
        {**_DEEPSEEK, **_SIGMOID, CHOSEN: 8, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5},
        _EPSILON,
    ),
}


def flavour_of(decoder: Decoder, is_from_0_4: bool) -> Flavour | None:
    """The stock model of these sizes, with the settings of that release."""
    sizes = decoder.size("vocab_size"), decoder.size(HIDDEN), decoder.size(LAYERS)
    found = _FLAVOURS.get((decoder.type.model_type, *sizes))
    return replace(found, settings={**found.settings, **found.in_0_4}) if found and is_from_0_4 else found
