"""Where a config computes otherwise than torchtitan's stock models. A run may have too, and no file says."""

from __future__ import annotations

from collections.abc import Iterator

from ckpt_cli.core.errors import Problem
from ckpt_cli.core.models.families.decoders import LLAMA, Decoder, Settings
from ckpt_cli.core.models.families.doubts import doubt
from ckpt_cli.core.models.families.mixtures import DEEPSEEK_V3, QWEN3_MOE
from ckpt_cli.core.models.families.rotation import LLAMA3, Rotation, are_close
from ckpt_cli.core.models.families.torchtitan.flavours import flavour_of
from ckpt_cli.core.table.checkpoint import Checkpoint

_YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1}
_CHECKED_APART = ("rope_theta", "factor", "mscale", "scoring_func")


def unlike_stock(saved: Checkpoint, decoder: Decoder, is_rope_known: bool) -> Iterator[Problem]:
    """A model of other sizes than any stock one is held only to what its family's all have in common."""
    is_from_0_4 = any(name.endswith(".w13.weight") for name in saved.entries)
    flavour = flavour_of(decoder, is_from_0_4)
    stock = {**({"norm_topk_prob": True} if decoder.type is QWEN3_MOE else {}), **(flavour.settings if flavour else {})}
    name = f"torchtitan's stock {decoder.type.model_type}" + (f" {flavour.name}" if flavour else "")
    if decoder.type is DEEPSEEK_V3:
        yield from _softmax(saved, decoder, stock, name)
    changes = {key: each for key, each in stock.items() if key not in _CHECKED_APART and decoder.settings[key] != each}
    found = [f"{key} is {decoder.settings[key]!r:.20}, and not {each}" for key, each in changes.items()]
    if not is_rope_known and (rope := _rope(decoder, stock, is_from_0_4)):
        found.append(rope[0])
        changes |= rope[1]
    if changes:
        message = f"differs from {name}, and the run's own settings are not saved: {'; '.join(found)}"
        yield doubt(decoder, message, "If the run had the stock settings", changes)


def _rope(decoder: Decoder, stock: Settings, is_from_0_4: bool) -> tuple[str, Settings] | None:
    """How the config's RoPE differs, and the changes that mend it."""
    rotation = Rotation(decoder)
    theta = stock.get("rope_theta", rotation.theta)
    scaling: Settings | None = None
    if decoder.type is LLAMA:
        scaling = {**LLAMA3, "factor": stock.get("factor", LLAMA3["factor"])}
        is_same = are_close(rotation.frequencies(), rotation.frequencies_with(scaling, theta))
        reason = f"Llama 3.1's RoPE scaling by {scaling['factor']:g} applies from 0.2 on"
    elif decoder.type is DEEPSEEK_V3 and is_from_0_4:
        scaling = {**_YARN, **dict.fromkeys(("mscale", "mscale_all_dim"), stock.get("mscale", 1.0))}
        is_same = _is_yarn(rotation, {**scaling, **_YARN_DEFAULTS} if stock else {})
        reason = "0.4 applies YaRN, also to the softmax's scale"
    elif decoder.type is DEEPSEEK_V3:
        is_same, reason = rotation.kind == "default", "0.2 scales RoPE only if the run's seq_len is above 4096"
    else:
        is_same, reason = rotation.kind == "default" or "rope_theta" not in stock, "RoPE is not scaled"
    if theta != rotation.theta:
        reason = f"rope_theta is {rotation.theta:g}, and not {theta:g}"
    elif is_same:
        return None
    return reason, rotation.changes_for(scaling, theta)


def _is_yarn(rotation: Rotation, wanted: Settings) -> bool:
    """With unequal mscales, transformers also scales the rotated rows, which torchtitan never does."""
    own = {**_YARN_DEFAULTS, **rotation.scaling, "rope_type": rotation.kind}
    has_one_scale = bool(own.get("mscale")) and own["mscale"] == own.get("mscale_all_dim")
    return rotation.kind == "yarn" and has_one_scale and all(own.get(key) == each for key, each in wanted.items())


def _softmax(saved: Checkpoint, decoder: Decoder, stock: Settings, name: str) -> Iterator[Problem]:
    if (function := decoder.settings.get("scoring_func", "sigmoid")) != "sigmoid":
        reason = f"its config has the scoring_func {function!r:.40}"
    elif stock.get("scoring_func") == "softmax":
        reason = f"it has the sizes of {name}, which uses softmax"
    else:
        return
    message = f"cannot be a 'deepseek_v3', which scores experts by sigmoid, since {reason}"
    hint = "If the run did use sigmoid, accept this. One file, without --base, keeps torchtitan's form."
    yield Problem("setting-ignored", message, str(saved.location), hint)
