"""A config's rotary embedding, as llama.cpp's metadata and tensors."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckpt_cli.core.data.pieces import InMemory
from ckpt_cli.core.dtypes import FLOAT32
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.gguf.text_model import TextModel
from ckpt_cli.core.table.checkpoint import Role, Tensor

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_ORIGINAL = "original_max_position_embeddings"
_YARN_CONSTANTS = {"beta_fast": (32, None), "beta_slow": (1, None), "truncate": (True,)}


@dataclass
class Rope:
    keys: dict[str, Any]
    """Below the architecture's name."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    """A description of each setting that llama.cpp would not follow."""
    notes: list[str] = field(default_factory=list)


def rope_of(model: TextModel) -> Rope:
    full, sliding = _parameters(model)
    is_phi = "longrope" in model.family.rope_types
    kind, share = full.get("rope_type", full.get("type", "default")), model.number("partial_rotary_factor", full)
    if is_phi and kind in ("su", "yarn"):  # Phi-3's first names for it
        kind = "longrope"
    size = int(model.count("head_dim") * (share if is_phi else 1))
    rope = Rope({"rope.freq_base": model.number("rope_theta", full), "rope.dimension_count": size})
    if share != 1 and not is_phi:
        rope.ignored.append(f"partial_rotary_factor is {share:g}, where llama.cpp rotates all of a head")
    if sliding is not None:
        rope.keys["rope.freq_base_swa"] = model.number("rope_theta", sliding)
        if sliding.get("rope_type", "default") != "default":
            rope.ignored.append("the sliding layers' RoPE is scaled, where llama.cpp scales only the others'")
    if kind not in model.family.rope_types:
        rope.ignored.append(f"rope_type is {kind!s:.40}, where llama.cpp has {', '.join(model.family.rope_types)}")
    elif kind == "linear":
        rope.keys |= {"rope.scaling.type": kind, "rope.scaling.factor": model.number("factor", full)}
    elif kind == "yarn":
        _add_yarn(rope, model, full)
    elif kind == "llama3":
        rope.tensors["rope_freqs.weight"] = _vector(_llama3_divisors(model, full, size))
    elif kind == "longrope":
        _add_longrope(rope, model, full, size)
    return rope


def _parameters(model: TextModel) -> tuple[Mapping[str, Any], Mapping[str, Any] | None]:
    """Those of the layers that see all tokens, and those of sliding layers that have their own.

    transformers 4 wrote `rope_theta` and `rope_scaling`, and 5 writes `rope_parameters`. This merges them as 5 does.
    """
    settings = model.settings
    scaling, given = _section(model, settings, "rope_scaling"), _section(model, settings, "rope_parameters")
    usual = {
        "rope_theta": settings["rope_theta"],
        "partial_rotary_factor": settings.get("partial_rotary_factor") or 1,
        _ORIGINAL: settings["max_position_embeddings"],
    }
    if "rope_local_base_freq" in model.family.defaults:
        sliding = {"rope_theta": settings["rope_local_base_freq"], **_section(model, given, "sliding_attention")}
        return usual | _section(model, given, "full_attention") | scaling, sliding
    outer = {_ORIGINAL: settings[_ORIGINAL]} if _ORIGINAL in settings else {}
    return usual | (scaling or given) | outer, None


def _section(model: TextModel, settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    section = settings.get(key) or {}
    if not isinstance(section, dict):
        raise CkptError(
            "bad-config", f"its {key} is {section!r:.40}; expected an object", model.decoder.config.location
        )
    return section


def _factor(model: TextModel, parameters: Mapping[str, Any]) -> float:
    if parameters.get("factor") is None:
        return model.count("max_position_embeddings") / model.count(_ORIGINAL, parameters)
    return model.number("factor", parameters)


def _add_yarn(rope: Rope, model: TextModel, parameters: Mapping[str, Any]) -> None:
    factor = _factor(model, parameters)

    def magnitude(scale: float = 1) -> float:
        return 0.1 * scale * math.log(max(factor, 1)) + 1

    wanted = magnitude()
    if parameters.get("attention_factor") is not None:
        wanted = model.number("attention_factor", parameters)
    elif parameters.get("mscale") and parameters.get("mscale_all_dim"):
        wanted = magnitude(model.number("mscale", parameters)) / magnitude(model.number("mscale_all_dim", parameters))
    rope.keys |= {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": model.count(_ORIGINAL, parameters),
    }
    if wanted != magnitude():  # llama.cpp multiplies its own magnitude by this
        rope.keys["rope.scaling.attn_factor"] = wanted / magnitude()
    for key, allowed in _YARN_CONSTANTS.items():
        if (value := parameters.get(key, allowed[0])) not in allowed:
            rope.ignored.append(f"{key} is {json.dumps(value):.40}, where llama.cpp has {json.dumps(allowed[0])}")


def _llama3_divisors(model: TextModel, parameters: Mapping[str, Any], size: int) -> list[float]:
    base, factor, low, high, context = (
        model.number(key, parameters)
        for key in ("rope_theta", "factor", "low_freq_factor", "high_freq_factor", _ORIGINAL)
    )
    divisors = []
    for index in range(0, size, 2):
        turns = context / (2 * math.pi * base ** (index / size))
        if turns <= low:
            divisors.append(factor)
        elif turns >= high:
            divisors.append(1.0)
        else:
            smooth = (turns - low) / (high - low)
            divisors.append(1 / ((1 - smooth) / factor + smooth))
    return divisors


def _add_longrope(rope: Rope, model: TextModel, parameters: Mapping[str, Any], size: int) -> None:
    factor, original = _factor(model, parameters), model.count(_ORIGINAL, parameters)
    magnitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    if parameters.get("attention_factor") is not None:
        magnitude = model.number("attention_factor", parameters)
    rope.keys |= {"rope.scaling.original_context_length": original, "rope.scaling.attn_factor": magnitude}
    for length in ("long", "short"):
        key = f"{length}_factor"
        if not isinstance(factors := parameters.get(key), list) or len(factors) != size // 2:
            raise CkptError("bad-config", f"its {key} is not {size // 2} numbers", model.decoder.config.location)
        rope.tensors[f"rope_factors_{length}.weight"] = _vector([model.number(key, {key: each}) for each in factors])
    rope.notes.append(
        f"llama.cpp takes LongRoPE's long factors whenever its context is over {original:,} tokens, and transformers "
        f"only once the text is. Run it with `-c {original}` for shorter texts."
    )


def _vector(values: Sequence[float]) -> Tensor:
    return Tensor((len(values),), InMemory(struct.pack(f"<{len(values)}f", *values), FLOAT32), Role.BUFFER)
