"""Which way round a square weight is stored. PEFT asks the layer's class, which no file records."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from ckpt_cli.core.adapters.config import AdapterConfig
from ckpt_cli.core.adapters.placement import Fit, Placement
from ckpt_cli.core.models.config import ModelConfig

_CONV1D_NAMES = ("c_attn", "q_attn", "c_proj", "c_fc")
# The types whose experts have `is_transposed` set, in transformers 5.27.
TRANSPOSED_EXPERTS = ("aria", "aria_text", "ergo", "gpt_oss", "openai_privacy_filter")


class Orientation:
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
