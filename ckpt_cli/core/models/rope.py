"""RoPE's settings in the spelling of transformers 4, which ignores `rope_parameters` and takes its own defaults."""

from __future__ import annotations

from typing import Any

ROPE_KEYS = ("rope_scaling", "rope_parameters")
_FULL = "full_attention"
_NOT_SCALING = ("rope_theta", "partial_rotary_factor")
_PLAIN_KEYS = {"rope_theta": "rope_theta", "partial_rotary_factor": "partial_rotary_factor"}
_NEOX_KEYS = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_OLD_KEYS = {"gpt_neox": _NEOX_KEYS, "gpt_neox_japanese": _NEOX_KEYS}
# For the types of transformers 4.57 whose layers differ: its keys for the bases of the full and the sliding ones.
_BASES = {
    **dict.fromkeys(("gemma3_text", "gemma3n_text"), ("rope_theta", "rope_local_base_freq")),
    **dict.fromkeys(("modernbert", "modernbert-decoder"), ("global_rope_theta", "local_rope_theta")),
    "olmo3": ("rope_theta", "rope_theta"),
}
_PHI = ("phi3", "phi4_multimodal")


def with_both_ropes(settings: Any) -> Any:
    """In every section. transformers 5 reads the same from the result as from `settings`."""
    if not isinstance(settings, dict):
        return settings
    section = {key: with_both_ropes(each) if key.endswith("config") else each for key, each in settings.items()}
    section |= {key: with_both_ropes(section[key]) for key in ("encoder", "decoder") if key in section}
    rope = section.get("rope_parameters")
    if not isinstance(rope, dict) or section.get("rope_scaling"):  # transformers 5 prefers `rope_scaling` too
        return section
    return section | _older(rope, str(section.get("model_type")))


def rope_under(key: str, section: dict[str, Any]) -> Any:
    """What `key`, which is one of `ROPE_KEYS`, would hold if the config had that spelling."""
    scaling, parameters = (with_both_ropes(section).get(each) for each in ROPE_KEYS)
    is_by_layer = isinstance(parameters, dict) and _FULL in parameters
    return parameters if key == "rope_parameters" and (is_by_layer or not scaling) else scaling


def with_rope(section: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """Sets both spellings, since either may hide the other. The base and the rotated share stay unless given."""
    own = section.get("rope_parameters") or {}
    if not isinstance(own, dict) or not isinstance(value, dict | None) or (key == "rope_scaling" and not own):
        return section | {key: value}
    given = {"rope_type" if name == "type" else name: each for name, each in (value or {}).items()}
    before = section | (own[_FULL] if isinstance(own.get(_FULL), dict) else own)
    kept = {name: each for name, each in before.items() if name in _NOT_SCALING or name.startswith("mrope_")}
    flat = {"rope_type": "default", **kept, **given}
    rope = given if _FULL in given else own | {_FULL: flat} if _FULL in own else flat
    changed: dict[str, Any] = with_both_ropes(section | {"rope_parameters": rope, "rope_scaling": None})
    return changed | {key: changed[key] or value}


def _older(rope: dict[str, Any], model_type: str) -> dict[str, Any]:
    if "rope_theta" in rope:
        keys = _OLD_KEYS.get(model_type, _PLAIN_KEYS)
        return {old: rope[new] for new, old in keys.items() if new in rope} | _scaling(rope, model_type)
    full, sliding = rope.get(_FULL), rope.get("sliding_attention")
    if model_type not in _BASES or not (isinstance(full, dict) and isinstance(sliding, dict)):
        return {}
    bases = zip(reversed(_BASES[model_type]), (sliding, full), strict=True)
    older = {key: each["rope_theta"] for key, each in bases if "rope_theta" in each}
    return older if model_type.startswith("modernbert") else older | _scaling(full, model_type)


def _scaling(rope: dict[str, Any], model_type: str) -> dict[str, Any]:
    scaling = {key: each for key, each in rope.items() if key not in _NOT_SCALING}
    if scaling.keys() <= {"rope_type", "type"} and scaling.get("rope_type", "default") in ("default", "axial"):
        return {}
    if model_type in _PHI and "long_factor" in scaling:  # transformers 4 allows these three keys and no other
        lists = {key: scaling.pop(key, None) for key in ("short_factor", "long_factor")}
        if scaling.keys() <= {"rope_type", "type", "original_max_position_embeddings"}:
            length = {key: each for key, each in scaling.items() if key == "original_max_position_embeddings"}
            return {"rope_scaling": {"type": "longrope", **lists}, **length}
        scaling |= lists
    return {"rope_scaling": scaling}
