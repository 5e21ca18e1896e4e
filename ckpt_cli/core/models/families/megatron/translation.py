"""What a Megatron run's settings say of a config: what agrees, what must change, and what no config can express."""

from __future__ import annotations

import json
from typing import Any

from ckpt_cli.core.errors import Problem, some_of
from ckpt_cli.core.models.families.decoders import EXPERTS, HEADS, KEY_HEADS, LAYERS, Decoder, DecoderType, Window
from ckpt_cli.core.models.families.family import ConfigVerdict
from ckpt_cli.core.models.families.megatron.fields import FIXED, class_of
from ckpt_cli.core.models.families.megatron.rope import RunRope, is_same
from ckpt_cli.core.models.families.megatron.settings import RunSettings
from ckpt_cli.core.models.families.mixtures import CHOSEN, LINEAR_HEADS, LINEAR_KEY_HEADS

_SIZES = {"num_attention_heads": HEADS, "num_query_groups": KEY_HEADS, "kv_channels": "head_dim"}
_LATENT_SIZES = {
    "num_attention_heads": HEADS,
    "qk_head_dim": "qk_nope_head_dim",
    "qk_pos_emb_head_dim": "qk_rope_head_dim",
    "v_head_dim": "v_head_dim",
}
_LINEAR_SIZES = (LINEAR_HEADS, LINEAR_KEY_HEADS, "linear_key_head_dim", "linear_value_head_dim")
_ESSENTIAL = {"num_attention_heads": "heads", "rotary_base": "RoPE", "layernorm_epsilon": "epsilon"}
_LARGEST_LATENT_EPSILON = 1e-5
"""transformers fixes it at 1e-6. Releases with 1e-5, such as Moonlight, are served so too."""


def sizes_of(kind: DecoderType) -> dict[str, str]:
    """The run's sizes that no shape shows, each with its name in transformers."""
    sizes = _LATENT_SIZES if kind.has_latent_attention else _SIZES
    return sizes | {key: key for key in _LINEAR_SIZES if key in kind.defaults}


class Translation:
    def __init__(self, run: RunSettings, decoder: Decoder) -> None:
        self._run, self._decoder, self._usual = run, decoder, decoder.type.defaults
        self.rope = RunRope(run, decoder)
        self.wanted: dict[str, Any] = {}
        """All that the run records, but for sizes and RoPE."""
        self._unexpressed = list(self.rope.unexpressed)
        self._norms_and_scales()
        self._activation()
        self._window()
        if any(name.endswith(("mlp.gate.weight", "mlp.router.weight")) for name in decoder.shapes):
            self._routing()

    def verdict(self) -> ConfigVerdict:
        run, settings = self._run, self._decoder.settings
        changes = {key: each for key, each in self.wanted.items() if not is_same(each, settings.get(key))}
        contradictions = [
            f"the run's {own} is {run.get(own)!r:.40}, where it needs {settings[theirs]!r:.40}"
            for own, theirs in sizes_of(self._decoder.type).items()
            if run.get(own, settings[theirs]) != settings[theirs]
        ]
        unconfirmed = [title for key, title in _ESSENTIAL.items() if key not in run]
        notes = [f"No record of the run's settings confirms the config's {', '.join(unconfirmed)}."]
        notes = notes if unconfirmed else []
        if not run.values:
            notes.append(
                "The norms are taken as the family stores them, which is wrong if the run stored them minus one."
            )
        return ConfigVerdict(changes | dict(self.rope.changes()), contradictions, self._problems(), notes)

    def _problems(self) -> list[Problem]:
        run, path = self._run, str(self._run.location)
        others = [name for name in run.values if class_of(name) != "translated" and run.get(name) is not None]
        known = [name for name in others if class_of(name) == "refused" and not self._is_usual(name)]
        unknown = [name for name in others if class_of(name) != "refused"]
        problems = []
        if names := [*self._unexpressed, *known]:
            told = (name if run.get(name) is True else f"{name}={json.dumps(run.get(name)):.40}" for name in names)
            message = (
                f"was trained with settings that '{self._decoder.type.model_type}' cannot express: {some_of(told)}"
            )
            hint = "The model would load, and compute something else. One file, without --base, keeps Megatron's form."
            problems.append(Problem("setting-ignored", message, path, hint))
        if self.rope.lacks_yarn:
            message = "has no YaRN, which the run had without recording its factor"
            hint = "Give --base a folder whose config has the run's RoPE scaling."
            problems.append(Problem("base-differs", message, str(self._decoder.config.location), hint))
        if unknown:
            message = f"was trained with settings that are not known to be harmless: {some_of(unknown, 30)}"
            hint = "If none of them changes what the model computes, accept this."
            problems.append(Problem("setting-unknown", message, path, hint))
        return problems

    def _is_usual(self, name: str) -> bool:
        value = self._run.get(name)
        return all(each in FIXED.get(name, ()) for each in (value if isinstance(value, list) else [value]))

    def _require(self, name: str, *allowed: Any) -> None:
        if name in self._run and not any(is_same(self._run.get(name), each) for each in allowed):
            self._unexpressed.append(name)

    def _norms_and_scales(self) -> None:
        run, decoder = self._run, self._decoder
        if (epsilon := run.number("layernorm_epsilon")) is not None:
            self.wanted["rms_norm_eps"] = epsilon
        length, allowed = run.get("seq_length"), decoder.settings.get("max_position_embeddings")
        if type(length) is int and type(allowed) is int and length > allowed:
            self.wanted["max_position_embeddings"] = length
        is_latent = decoder.type.has_latent_attention
        size = decoder.size("qk_nope_head_dim + qk_rope_head_dim" if is_latent else "head_dim")
        self._require("softmax_scale", None, size**-0.5)
        if is_latent:
            self.wanted["rope_interleave"] = True
            key = "attention_latent_norm_epsilon" if run.get("attention_latent_norm_epsilon") else "layernorm_epsilon"
            self._unexpressed += [key] if run.number(key, 0) > _LARGEST_LATENT_EPSILON * 1.001 else []

    def _activation(self) -> None:
        run = self._run
        if "swiglu_limit" not in self._usual:
            self._require("activation", "silu")
            self._require("glu_linear_offset", None, 0)
            self._require("activation_func_clamp_value", None)
            if run.get("activation") == "silu" and self._decoder.settings["hidden_act"] != "swish":
                self.wanted["hidden_act"] = "silu"
            return
        self._require("activation", "quick_gelu")
        self._require("glu_linear_offset", 1)
        if limit := run.number("activation_func_clamp_value"):
            self.wanted |= {"swiglu_limit": float(limit), "swiglu_alpha": self._usual["swiglu_alpha"]}
        else:
            self._require("activation_func_clamp_value")

    def _window(self) -> None:
        run, form, settings = self._run, self._decoder.type.window, self._decoder.settings
        if "window_size" not in run:
            return
        sides = run.get("window_size", [-1, 0])
        if not isinstance(sides, list) or [type(each) for each in sides] != [int, int]:
            raise run.bad("window_size", "two counts")
        sliding = [sides[0] >= 0 and self._slides(index) for index in range(self._decoder.size(LAYERS))]
        by_layer = form in (Window.BY_LAYER, Window.SWITCHED_BY_LAYER)
        is_switched = form in (Window.SWITCHED, Window.SWITCHED_BY_LAYER)
        if any(sliding) and (form is None or sides[1] > 0 or not (by_layer or all(sliding))):
            self._unexpressed.append("window_size")
            return
        if any(sliding) or form is Window.ALL_LAYERS:
            self.wanted["sliding_window"] = sides[0] + 1 if any(sliding) else None  # transformers counts the token too
        if is_switched:
            self.wanted["use_sliding_window"] = any(sliding)
        usual = [not is_switched and index % 2 == 0 for index in range(len(sliding))]  # without `layer_types`
        if by_layer and (sliding != usual or settings.get("layer_types")):
            self.wanted["layer_types"] = ["sliding_attention" if each else "full_attention" for each in sliding]

    def _slides(self, layer: int) -> bool:
        """A HybridModel counts attention and MLP as a layer each."""
        skip, index = self._run.get("window_attn_skip_freq"), layer * (2 if self._run.get("is_hybrid_model") else 1)
        if skip is None:
            return True
        if type(skip) is int and skip > 0:
            return bool((index + 1) % skip)
        if not isinstance(skip, list) or index >= len(skip):
            raise self._run.bad("window_attn_skip_freq", "a count, or a switch for each layer")
        return bool(skip[index])

    def _routing(self) -> None:
        run = self._run
        if chosen := run.count("moe_router_topk", self._decoder.size(EXPERTS)):
            self.wanted[CHOSEN] = chosen
        if "n_group" in self._usual:
            self._routing_by_groups(self.wanted.get(CHOSEN) or self._decoder.size(CHOSEN))
            return
        self._require("moe_router_score_function", "softmax")
        self._require("moe_router_topk_scaling_factor", None, 1)
        self._require("moe_router_group_topk", None, run.get("moe_router_num_groups"))
        if "norm_topk_prob" not in self._usual:
            self._require("moe_router_pre_softmax", False)
        elif "moe_router_pre_softmax" in run:
            self.wanted["norm_topk_prob"] = not run.get("moe_router_pre_softmax")

    def _routing_by_groups(self, chosen: int) -> None:
        run = self._run
        self._require("moe_router_score_function", "sigmoid")
        if "moe_router_score_function" in run:
            self.wanted["norm_topk_prob"] = chosen > 1
        if "moe_router_topk_scaling_factor" in run:
            self.wanted["routed_scaling_factor"] = float(run.number("moe_router_topk_scaling_factor") or 1)
        if "moe_router_group_topk" not in run:
            return
        groups, kept = run.count("moe_router_num_groups") or 1, run.count("moe_router_group_topk")
        self.wanted |= {"n_group": groups if kept else 1, "topk_group": kept or 1}
        # transformers scores a group by its two best experts, and Megatron by its share of the chosen ones.
        if kept and kept != groups and chosen // kept != 2:
            self._unexpressed.append("moe_router_group_topk")
