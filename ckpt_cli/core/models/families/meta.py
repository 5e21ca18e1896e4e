"""The format of Meta's and Mistral's own releases: the names of torchtitan's Llama, and a `params.json`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from ckpt_cli.core.containers.metadata import TRAINED_WITH
from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.errors import CkptError, Problem, some_of
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.models.families import decoders
from ckpt_cli.core.models.families.decoders import HEADS, HIDDEN, INNER, KEY_HEADS, LAYERS, Decoder, Settings
from ckpt_cli.core.models.families.doubts import doubt
from ckpt_cli.core.models.families.family import ConfigVerdict, Family
from ckpt_cli.core.models.families.flat import FlatDialect
from ckpt_cli.core.models.families.rotation import LLAMA3, Rotation, is_amount
from ckpt_cli.core.models.families.run_record import differing_names, record_in, with_record
from ckpt_cli.core.models.families.torchtitan.rules import LLAMA
from ckpt_cli.core.table.checkpoint import Checkpoint

_PARAMS = "params.json"
_SIZES = {"dim": HIDDEN, "n_layers": LAYERS, "n_heads": HEADS, "n_kv_heads": KEY_HEADS}
_SIZES |= {"head_dim": "head_dim", "hidden_dim": INNER}
_COMPARED = (*_SIZES, "norm_eps", "rope_theta", "use_scaled_rope", "sliding_window")
_HARMLESS = ["vocab_size", "multiple_of", "ffn_dim_multiplier", "max_batch_size", "max_seq_len", "tied_embeddings"]
_HARMLESS += ["max_position_embeddings"]


class MetaNames(FlatDialect):
    def recognises(self, checkpoint: Checkpoint) -> bool:
        """Without its settings, it cannot be told from torchtitan's."""
        if not super().recognises(checkpoint):
            return False
        # The settings are those of the file that Meta's and Mistral's loaders take, and of no other beside it.
        is_released = any(file.location.name.startswith("consolidated") for file in checkpoint.files)
        return TRAINED_WITH in checkpoint.metadata or (is_released and _params_file(checkpoint).is_file())

    def with_settings(self, checkpoint: Checkpoint) -> Checkpoint:
        if TRAINED_WITH in checkpoint.metadata:
            return checkpoint
        file = _params_file(checkpoint)
        saved = read_settings(file)
        if not isinstance(saved, dict):
            raise CkptError("bad-settings", "does not hold the model's settings", file)
        # Of other settings only the name is kept, since a value could be anything.
        record = {
            str(key)[:80]: each if _is_understood(key, each) else "set"
            for key, each in saved.items()
            if key not in _HARMLESS and (each or key in _COMPARED)
        }
        return with_record(checkpoint, record)

    def confirm(self, checkpoint: Checkpoint, decoder: Decoder) -> ConfigVerdict:
        record, where = record_in(checkpoint), str(checkpoint.location)
        params = {key: each for key, each in record.items() if _is_understood(key, each)}
        sizes = [
            f"it has {ours}={decoder.settings.get(ours)!r:.40}, and {_PARAMS} has {theirs}={params[theirs]}"
            for theirs, ours in _SIZES.items()
            if params.get(theirs) not in (None, decoder.settings.get(ours))
        ]
        problems = []
        if params.get("sliding_window") and not decoder.type.window:
            message = f"has a sliding_window in its {_PARAMS}, which '{decoder.type.model_type}' cannot express"
            problems.append(Problem("setting-ignored", message, where, "Give --base a folder with a Mistral's config."))
        if unknown := [key for key in record if key not in params]:
            message = f"has settings in its {_PARAMS} that are not known to be harmless: {some_of(unknown, 30)}"
            hint = "If the config has the same, or none of them changes what the model computes, accept this."
            problems.append(Problem("setting-unknown", message, where, hint))
        # Each release's code has another default.
        notes = [] if params.get("rope_theta") else [f"{_PARAMS} has no rope_theta, so nothing confirms the config's."]
        return ConfigVerdict(_changes(params, unknown, decoder), sizes, problems, notes)

    def doubts(self, checkpoint: Checkpoint, decoder: Decoder) -> Sequence[Problem]:
        rotation = Rotation(decoder)
        if not record_in(checkpoint).get("use_scaled_rope") or rotation.kind == "llama3":
            return []
        message = f"lacks the RoPE scaling that {_PARAMS} asks for, without saying by which factor"
        case = "For Llama 3.1's, which is not that of 3.2's small models"
        return [doubt(decoder, message, case, rotation.changes_for(LLAMA3, rotation.theta))]


def differing_params(one: Checkpoint, other: Checkpoint) -> list[str]:
    """Those that change what the weights compute, if both have theirs."""
    if not (META.recognises(one) and META.recognises(other)):
        return []
    own, theirs = (record_in(META.with_settings(each)) for each in (one, other))
    return differing_names(own, theirs)


def _params_file(checkpoint: Checkpoint) -> Location:
    location = checkpoint.location
    return (location if location.is_folder() else location.parent) / _PARAMS


def _is_understood(key: str, value: Any) -> bool:
    if key == "use_scaled_rope":
        return isinstance(value, bool | None)
    return key in _COMPARED and (value is None or is_amount(value))


def _changes(params: Settings, unknown: Collection[str], decoder: Decoder) -> Settings:
    """An unknown setting may be what a config's window or scaling stands for, so then those stay."""
    rotation, changes = Rotation(decoder), {}
    theta, keeps_scaling = params.get("rope_theta") or rotation.theta, params.get("use_scaled_rope") or unknown
    if theta != rotation.theta or (rotation.kind != "default" and not keeps_scaling):
        changes = rotation.changes_for(rotation.scaling if keeps_scaling else None, theta)
    wanted = {"rms_norm_eps": params["norm_eps"]} if params.get("norm_eps") else {}
    if decoder.type.window and (params.get("sliding_window") or not unknown):
        wanted["sliding_window"] = params.get("sliding_window")
    return changes | {key: each for key, each in wanted.items() if decoder.settings[key] != each}


FAMILIES = [Family(decoders.LLAMA, LLAMA), Family(decoders.MISTRAL, LLAMA)]
META = MetaNames("Meta", FAMILIES, ["layers.0.attention.wq.weight"])
