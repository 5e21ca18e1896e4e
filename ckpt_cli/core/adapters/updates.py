"""What an adapter's layers do to each weight of the base. Every key of a layer is used, or nothing is."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ckpt_cli.core.adapters.config import AdapterConfig
from ckpt_cli.core.adapters.layers import LORA_BIAS, MAGNITUDE, TOKEN_ROWS, AdapterLayer
from ckpt_cli.core.adapters.mergeable import USE_PEFT
from ckpt_cli.core.adapters.placement import Fit, Placement
from ckpt_cli.core.adapters.product import Factor, Update
from ckpt_cli.core.data.computed import cast
from ckpt_cli.core.data.pieces import Data, InMemory, chain
from ckpt_cli.core.dtypes import FLOAT32
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.kinds import ProblemKind
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.table.checkpoint import Tensor

_ONE = Factor(InMemory(struct.pack("<f", 1), FLOAT32), rank=1, is_b=False)
_OTHER_CONFIG = "It may be another run's config; --adapter-config PATH gives the right one."
# Subclasses of Embedding and Linear that are not linear in their weight alone, by the start of the model's type.
_STEPS_AFTER = {
    "embed_tokens.weight": ("inkling", "muse_glimmer", "muse_spark"),
    "lm_head.weight": ("dory",),
}
_CONV1D_NAMES = ("c_attn", "q_attn", "c_proj", "c_fc")
# The types whose experts have `is_transposed` set, in transformers 5.27.
TRANSPOSED_EXPERTS = ("aria", "aria_text", "ergo", "gpt_oss", "openai_privacy_filter")


def _has_step_after(model_type: str, weight: str) -> bool:
    return any(weight.endswith(leaf) and model_type.startswith(types) for leaf, types in _STEPS_AFTER.items())


@dataclass(frozen=True)
class TokenRows:
    """Rows that take the place of the weight's own, although PEFT calls them a delta."""

    indices: Sequence[int]
    rows: Data

    def put_into(self, weight: Tensor) -> Data:
        own, rows = cast(weight.data, FLOAT32), cast(self.rows, FLOAT32)
        width, parts, done = weight.numel // weight.shape[0], [], 0
        for index, row in sorted((index, row) for row, index in enumerate(self.indices)):
            parts += [own.slice(done * width, index * width), rows.slice(row * width, (row + 1) * width)]
            done = index + 1
        return chain([*parts, own.slice(done * width, own.numel)])


class Updates:
    """`sums` and `token_rows` go by the base's names. Raises with every cause at once."""

    def __init__(self, fit: Fit, config: AdapterConfig) -> None:
        model_config = fit.base.model.config
        self.sums: dict[str, Update] = {}
        self.token_rows: dict[str, TokenRows] = {}
        self._fit, self._config, self._tensors = fit, config, fit.adapter.checkpoint.tensors
        self._used: set[str] = set()
        self._faults: dict[tuple[ProblemKind, str, str | None], list[str]] = {}
        self._placed: list[Placement] = []
        orientation = Orientation(fit, config, model_config)
        for ways in fit.ways:
            if (way := orientation.choose(ways)) is None:
                self._used.update(key for each in ways[0] for key in each.layer.keys.values())
                what = "no file says which way round these square weights are stored"
                self._fault("unmergeable", what, USE_PEFT, ways[0][0].weight)
            for placement in way or ():
                self._add(placement)
        for weight, layer in fit.token_rows.items():
            self._add_token_rows(weight, layer)
        model_type = (model_config and model_config.model_type) or ""
        for weight in (name for name in [*self.sums, *self.token_rows] if _has_step_after(model_type, name)):
            what = "these layers norm or scale their own output, and PEFT's update goes around that"
            self._fault("unmergeable", what, "Keep the adapter apart from its base.", weight)
        for key in (key for layer in fit.adapter.layers for key in layer.keys.values() if key not in self._used):
            self._fault(
                "adapter-unused", "these are no part of a whole LoRA layer, so a merge would lose them", None, key
            )
        if self._faults:
            path = str(fit.adapter.checkpoint.location)
            raise CkptError.of(
                [
                    Problem(kind, f"{what}: {folded_text(names, 4)}", path, hint, tuple(names))
                    for (kind, what, hint), names in self._faults.items()
                ]
            )

    def _fault(self, kind: ProblemKind, what: str, hint: str | None, name: str) -> None:
        self._faults.setdefault((kind, what, hint), []).append(name)

    def _take(self, layer: AdapterLayer, part: str) -> Data | None:
        if part not in layer.keys:
            return None
        self._used.add(layer.keys[part])
        return self._tensors[layer.keys[part]].data

    def _add(self, placement: Placement) -> None:
        layer, config, weight = placement.layer, self._config, placement.weight
        if ".original_module" in layer.path:
            return  # beside a trained copy of the module, it took no part in training
        a, b, bias, magnitude = (self._take(layer, part) for part in (*layer.factor_parts, LORA_BIAS, MAGNITUDE))
        assert a is not None
        assert b is not None
        target, is_inner = placement.settings_name, placement.is_attention_output
        rank, wanted = self._tensors[layer.factors[0]].shape[0] // placement.experts, config.value_for("r", target)
        if rank != wanted:
            self._fault("bad-config", f"the config's rank is {wanted}, but these have {rank}", _OTHER_CONFIG, target)
        for setting, data in (("use_dora", magnitude), ("lora_bias", bias)):
            if bool(config[setting]) != (data is not None):
                what = f"the config has {setting} {'on, but these lack' if data is None else 'off, but these have'}"
                self._fault("bad-config", f"{what} its weights", _OTHER_CONFIG, target)
        if not all(each.dtype.is_floating and each.numel for each in (a, b, bias, magnitude) if each is not None):
            self._fault("unmergeable", "the adapter's weights are not floating-point numbers", None, target)
        if weight in self.sums or (magnitude is not None and placement.experts > 1):
            self._fault("unmergeable", "these have more than a LoRA layer can have", USE_PEFT, weight)
        scale = config.scale_for(target) * (2 if is_inner and self._applied_output_twice() else 1)
        inputs, outputs = Factor(a, rank, False, placement.experts), Factor(b, rank, True, placement.experts)
        rows, columns = (inputs, outputs) if placement.is_transposed else (outputs, inputs)
        self.sums[weight] = Update(rows, columns, scale, magnitude)
        self._placed.append(placement)
        if bias is not None:
            name = weight.removesuffix("weight") + "bias"
            self.sums[name] = Update(Factor(bias, 1, True), _ONE, scale)
            if name not in self._fit.base.tensors:
                self._fault("unmergeable", "the base has no bias that lora_bias could be added to", None, name)

    def _applied_output_twice(self) -> bool:
        """As PEFT did in MultiheadAttention until just after 0.21.0."""
        release, is_final = self._config.release, "dev" not in (self._config["peft_version"] or "")
        return release is None or release < ((0, 22, 0) if is_final else (0, 21, 1))

    def _add_token_rows(self, weight: str, layer: AdapterLayer) -> None:
        rows, indices = self._take(layer, TOKEN_ROWS), self._config.token_indices_for(layer.module)
        assert rows is not None
        count, size = self._tensors[layer.keys[TOKEN_ROWS]].shape[0], self._fit.shape_of(weight)[0]
        if not isinstance(indices, list) or not all(type(each) is int for each in indices) or len({*indices}) != count:
            what = f"trainable_token_indices does not list {count:,} different tokens for"
            self._fault("bad-config", what, _OTHER_CONFIG, layer.module)
        elif len(indices) != count or not all(0 <= each < size for each in indices):
            what = f"trainable_token_indices goes past the {size:,} rows that the base and the adapter have of"
            self._fault("base-differs", what, "If tokens were added, give a base that has them.", weight)
        else:
            self.token_rows[weight] = TokenRows(indices, rows)

    def doubts(self) -> Iterator[Problem]:
        """What may have been merged otherwise than it was trained."""
        config, path = self._config, str(self._config.location)
        if untargeted := [each.settings_name for each in self._fit.untargeted]:
            message = f"does not target these layers, which were merged all the same: {folded_text(untargeted, 4)}"
            yield Problem("merge-doubt", message, path, _OTHER_CONFIG, tuple(untargeted))
        names = (each.settings_name for each in self._placed)
        overlaps = [name for name in names if len({*config.patterns_for("lora_alpha", name)}) > 1]
        if overlaps and (config.release or ()) < (0, 22, 0):
            message = f"has alpha patterns that overlap, which PEFT may have reordered: {folded_text(overlaps, 4)}"
            yield Problem("merge-doubt", message, path, "The first one counts. Put them in the order that the run had.")
        is_unsloth = "unsloth" in f"{config['auto_mapping']} {config['base_model_name_or_path']}".lower()
        if is_unsloth and any(each.experts > 1 for each in self._placed):
            message = "may be Unsloth's, which until September 2026 packed the experts' B otherwise, in the same shapes"
            yield Problem(
                "merge-doubt", message, path, "It would be merged as PEFT reads it. Compare the two models' outputs."
            )


class Orientation:
    """Which way round a square weight is stored. PEFT asks the layer's class, which no file records."""

    def __init__(self, fit: Fit, adapter_config: AdapterConfig, config: ModelConfig | None) -> None:
        self._tensors, self._adapter_config = fit.base.tensors, adapter_config
        self._model_type = config.model_type if config else None

    def choose(self, ways: Sequence[tuple[Placement, ...]]) -> tuple[Placement, ...] | None:
        """None if the files do not settle it."""
        if len(ways) > 1:
            first = ways[0][0]
            is_transposed = self._are_experts_transposed() if first.is_parameter else self._is_conv1d(first.weight)
            ways = [way for way in ways if any(each.is_transposed for each in way) is is_transposed]
        return ways[0] if len(ways) == 1 else None

    def _are_experts_transposed(self) -> bool | None:
        """Before 0.19, PEFT took all experts for transposed, and 0.19.0 had the two kinds the wrong way round."""
        release = self._adapter_config.release
        is_final = "dev" not in (self._adapter_config["peft_version"] or "")
        if release is not None and release < (0, 19, 0) and is_final:
            return True
        if release is None or release < (0, 19, 1) or self._model_type is None:
            return None
        return self._model_type in TRANSPOSED_EXPERTS

    def _is_conv1d(self, weight: str) -> bool | None:
        """`fan_in_fan_out` is saved as the last layer left it, or as the user guessed it. So the neighbours decide."""
        module = weight.rpartition(".")[0]
        if f"{module}.bias" not in self._tensors:
            return False  # a Conv1D always has one
        parts = module.split(".")
        parents = (".".join(parts[:depth]) for depth in reversed(range(len(parts))))
        nearest = next((self._kinds[parent] for parent in parents if parent in self._kinds), set())
        is_flagged = bool(self._adapter_config["fan_in_fan_out"])
        if nearest == {True}:
            return True if is_flagged or parts[-1] in _CONV1D_NAMES else None
        if nearest == {False}:
            return None if is_flagged and self._model_type is None else False
        return None if nearest else is_flagged

    @cached_property
    def _kinds(self) -> dict[str, set[bool]]:
        """Under each module: whether its layers that are not square are Conv1D, as the lengths of their biases show."""
        kinds: defaultdict[str, set[bool]] = defaultdict(set)
        for name, tensor in self._tensors.items():
            *parts, leaf = name.split(".")
            bias = self._tensors.get(".".join([*parts, "bias"]))
            if leaf == "weight" and bias and len(set(tensor.shape)) == len(tensor.shape) == 2:
                for depth in range(len(parts)):
                    kinds[".".join(parts[:depth])].add(bias.shape == tensor.shape[1:])
        return dict(kinds)
