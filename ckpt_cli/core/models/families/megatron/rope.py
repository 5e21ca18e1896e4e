"""A Megatron run's rotary embedding, in the words of transformers."""

from __future__ import annotations

import math
from typing import Any

from ckpt_cli.core.models.families.decoders import Decoder, Settings
from ckpt_cli.core.models.families.megatron.settings import RunSettings

_THETA, _SHARE, _ORIGINAL = "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"
_PLAIN = {"rope_type": "default"}
_SWITCHES = {"linear": "seq_len_interpolation_factor", "llama3": "rope_scaling"}
"""For a scaling that a config has: the setting that shows whether the run had it."""


class RunRope:
    """The config's parameters, with what the run records in their place."""

    def __init__(self, run: RunSettings, decoder: Decoder) -> None:
        self._run, self._decoder, self._is_latent = run, decoder, decoder.type.has_latent_attention
        self.unexpressed: list[str] = []
        self.lacks_yarn = False
        """The run had YaRN, and neither its record nor the config gives the numbers."""
        self._before = _parameters(decoder)
        scaling = self._scaling()
        kept = {key: each for key, each in self._before.items() if key in (_THETA, _SHARE) or key.startswith("mrope")}
        self.parameters: dict[str, Any] = dict(self._before) if scaling is None else scaling | kept
        self.parameters[_THETA] = run.number("rotary_base", self._before[_THETA])
        # Megatron's YaRN rotates all of a head, whatever the setting says.
        share = 1.0 if run.get("position_embedding_type") == "yarn" else run.number("rotary_percent")
        if share is not None and _SHARE in decoder.type.defaults:
            self.parameters[_SHARE] = share
        elif share not in (None, 1):
            self.unexpressed.append("rotary_percent")

    def changes(self) -> Settings:
        """In the spelling that the config has."""
        if is_same(_effective(self.parameters), _effective(self._before)):
            return {}
        config = self._decoder.config.settings
        older = {key: each for key, each in self.parameters.items() if key in (_THETA, _SHARE)}
        older["rope_scaling"] = {key: each for key, each in self.parameters.items() if key not in older}
        if config.get("rope_parameters"):
            return {"rope_parameters": self.parameters, **{key: older[key] for key in older if config.get(key)}}
        if older["rope_scaling"] == _PLAIN and not self._decoder.settings.get("rope_scaling"):
            del older["rope_scaling"]
        return older

    def _scaling(self) -> dict[str, Any] | None:
        """None if the run's record does not say."""
        run = self._run
        kind = run.get("position_embedding_type")
        if self._is_latent:
            return self._latent_scaling()
        if kind == "yarn":
            factor = run.number("yarn_rotary_scaling_factor") or run.number("rotary_scaling_factor")
            # Megatron Bridge 0.3 saves none of YaRN's numbers.
            self.lacks_yarn = factor is None and self._before["rope_type"] != "yarn"
            return None if factor is None else self._yarn("yarn_", factor)
        if kind not in (None, "rope", "mrope"):  # for text, the three axes of `mrope` are alike
            self.unexpressed.append("position_embedding_type")
        stretch, is_llama3 = run.number("seq_len_interpolation_factor") or 1, run.get("rope_scaling", False)
        if type(is_llama3) is not bool or (is_llama3 and stretch != 1):
            self.unexpressed.append("rope_scaling")
            return None
        if is_llama3:
            band = run.get("llama3_band", [1.0, 4.0, 8192])
            if not isinstance(band, list) or len(band) != 3 or any(type(each) not in (int, float) for each in band):
                raise run.bad("llama3_band", "three numbers")
            factors = {"low_freq_factor": float(band[0]), "high_freq_factor": float(band[1]), _ORIGINAL: band[2]}
            return {"rope_type": "llama3", "factor": float(run.number("rope_scaling_factor", 8)), **factors}
        if stretch != 1:
            return {"rope_type": "linear", "factor": float(stretch)}
        switch = _SWITCHES.get(self._before["rope_type"], "position_embedding_type")
        return dict(_PLAIN) if switch in run else None

    def _latent_scaling(self) -> dict[str, Any] | None:
        run = self._run
        if "rope_type" not in run:
            return None
        factor, kind = run.number("rotary_scaling_factor", 40), run.get("rope_type", "yarn")
        if kind == "yarn":
            return self._yarn("", factor)
        # Megatron scales the softmax by this even without YaRN, and transformers does not.
        if kind != "rope" or _concentration(factor, run.number("mscale_all_dim", 0)) != 1:
            self.unexpressed.append("rope_type")
        return dict(_PLAIN)

    def _yarn(self, prefix: str, factor: float) -> dict[str, Any]:
        run = self._run
        if factor == 1:
            return dict(_PLAIN)
        found = {
            "rope_type": "yarn",
            "factor": float(factor),
            _ORIGINAL: run.number(prefix + _ORIGINAL, 4096),
            "beta_fast": float(run.number(f"{prefix}beta_fast", 32)),
            "beta_slow": float(run.number(f"{prefix}beta_slow", 1)),
        }
        if prefix and run.get("yarn_correction_range_round_to_int") is False:
            found["truncate"] = False
        scales = prefix if f"{prefix}mscale" in run else ""  # Megatron-LM has one pair of flags for both attentions
        one, every = (run.number(scales + key) for key in ("mscale", "mscale_all_dim"))
        if every:
            found |= {"mscale": float(1 if one is None else one), "mscale_all_dim": float(every)}
        is_ratio = one is not None and every is not None
        attention = _concentration(factor, one) / _concentration(factor, every) if is_ratio else _concentration(factor)
        return (
            found
            if is_same(attention, _effective(found)["attention_factor"])
            else found | {"attention_factor": attention}
        )


def _parameters(decoder: Decoder) -> dict[str, Any]:
    """Merged from both spellings, as transformers 5 merges them."""
    settings, config = decoder.settings, decoder.config.settings
    given = config.get("rope_scaling") or config.get("rope_parameters") or decoder.type.defaults.get("rope_scaling")
    given = given if isinstance(given, dict) else {}
    usual = {key: settings[key] for key in (_THETA, _SHARE) if settings.get(key) is not None}
    named = {"rope_type" if key == "type" else key: each for key, each in given.items()}
    return {**_PLAIN, _THETA: 1e4, **usual, **named}


def _concentration(factor: float, mscale: float = 1) -> float:
    return 0.1 * mscale * math.log(factor) + 1 if factor > 1 else 1


def _effective(parameters: Settings) -> dict[str, Any]:
    """With transformers' defaults, so that two spellings of one embedding are the same."""
    found = {_SHARE: 1, **{key: each for key, each in parameters.items() if each is not None}}
    numbers = [found.get(key, 0) for key in ("factor", "mscale", "mscale_all_dim")]
    if found["rope_type"] != "yarn" or any(type(each) not in (int, float) for each in numbers):
        return found
    factor, one, every = numbers
    attention = _concentration(factor, one) / _concentration(factor, every) if one and every else _concentration(factor)
    usual = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": attention}
    return usual | found | {"mscale": 1, "mscale_all_dim": every}


def is_same(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(is_same(each, other[key]) for key, each in one.items())
    are_numbers = isinstance(one, int | float) and isinstance(other, int | float)
    return math.isclose(one, other, rel_tol=1e-6) if are_numbers else bool(one == other)
