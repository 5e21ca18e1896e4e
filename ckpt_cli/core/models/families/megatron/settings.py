"""A Megatron run's settings, from wherever its trainer keeps them, under the names of Megatron Bridge."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ckpt_cli.core.containers.metadata import TRAINED_WITH
from ckpt_cli.core.containers.plain import plain
from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.megatron.records import arguments_in
from ckpt_cli.core.models.families.megatron.fields import FIXED, RENAMED, class_of, is_on
from ckpt_cli.core.models.families.run_record import record_in, with_record
from ckpt_cli.core.table.checkpoint import Checkpoint

_ACTIVATIONS = {"swiglu": "silu", "quick_geglu": "quick_gelu", "squared_relu": "squared_relu", "openai_gelu": "gelu"}
_LLAMA3_BAND = ("low_freq_factor", "high_freq_factor", "old_context_len")
_LENGTHS = ("max_position_embeddings", "seq_length", "encoder_seq_length")
_SPECS = ("transformer_layer_spec", "hybrid_stack_spec")
_KNOWN_CODE = ("megatron.", "nemo.")
_MOST_NODES = 2000


class RunSettings:
    """Only those that may matter. A name that is absent was not recorded, while None is a setting that was off."""

    def __init__(self, table: Checkpoint) -> None:
        self.location = table.location
        self.values: Mapping[str, Any] = record_in(table)

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def get(self, name: str, default: Any = None) -> Any:
        return default if self.values.get(name) is None else self.values[name]

    def number(self, name: str, default: float | None = None) -> Any:
        value = self.get(name, default)
        if value is not None and (type(value) not in (int, float) or not 0 <= value < 1e30):
            raise self.bad(name, "a number")
        return value

    def count(self, name: str, most: int = 1 << 30) -> int | None:
        value = self.get(name)
        if value is not None and (type(value) is not int or not 0 < value <= most):
            raise self.bad(name, f"a count from 1 to {most:,}")
        return value

    def bad(self, name: str, expected: str) -> CkptError:
        message = f"the run's {name} is {self.values.get(name)!r:.40}; expected {expected}"
        return CkptError("bad-settings", message, self.location)


def with_settings(table: Checkpoint) -> Checkpoint:
    if TRAINED_WITH in table.metadata or not (saved := next(filter(None, _records(table)), None)):
        return table
    return with_record(table, dict(sorted(_in_one_spelling(saved).items())))


def _records(table: Checkpoint) -> Iterator[Mapping[Any, Any]]:
    yield arguments_in(table.client_state)
    if table.run.is_torch or table.is_slimmed or table.layout in ("dcp", "megatron-dist"):
        folder = table.location if table.location.is_folder() else table.location.parent
        yield _in_file(folder / "run_config.yaml", "model")  # Megatron Bridge
        for home in (folder, folder.parent):
            yield _in_file(home / "context" / "model.yaml", "config")  # NeMo 2
            yield _in_file(home / "model_config.yaml")  # NeMo 1
        is_verls = folder.name == "dist_ckpt"
        for home in (folder, folder.parent, folder.parent.parent) if is_verls else (folder,):
            yield _in_file(home / "transformer_config.json")
    nemo = plain(table.client_state.get("hyper_parameters"))
    nemo = nemo.get("cfg", nemo) if isinstance(nemo, dict) else None
    yield nemo if isinstance(nemo, dict) and nemo.get("mcore_gpt") else {}


def _in_file(file: Location, section: str | None = None) -> Mapping[Any, Any]:
    found = read_settings(file) if file.is_file() else {}
    found = found.get(section, {}) if section and isinstance(found, dict) else found
    if not isinstance(found, dict):
        raise CkptError("bad-settings", "does not hold the model's settings", file)
    inner = found.get("transformer")
    if not isinstance(inner, dict):
        return found
    # The outer section has None for what only the inner one knows.
    return inner | {key: each for key, each in found.items() if each is not None or key not in inner}


def _in_one_spelling(saved: Mapping[Any, Any]) -> dict[str, Any]:
    given = {str(key): plain(each, _MOST_NODES) for key, each in saved.items() if class_of(str(key)) != "harmless"}
    given |= {new: given[old] for old, new in RENAMED.items() if old in given and not given.get(new)}
    found = {key: _bare(each) for key, each in given.items() if class_of(key) == "translated" or key in FIXED}
    # Of other settings only the name is kept, since a value could be anything, such as a token.
    found |= {key[:80]: True for key, each in given.items() if key not in found and _is_doubtful(key, each)}
    found |= {key: True for key in _SPECS if given.get(key) and not _code_named(given[key]).startswith(_KNOWN_CODE)}
    if activation := _activation(given):
        found["activation"] = activation
    if "swiglu" in given:  # which decides this too
        found.pop("gated_linear_unit", None)
    if given.get("apply_layernorm_1p"):
        found["layernorm_zero_centered_gamma"] = True
    if given.get("group_query_attention") is False or ("num_query_groups" in given and not given["num_query_groups"]):
        found["num_query_groups"] = found.get("num_attention_heads")
    if lengths := [each for key in _LENGTHS if type(each := given.get(key)) is int]:
        found["seq_length"] = max(lengths)
    if given.get("old_context_len"):  # NeMo 2 and the first releases of Bridge scale Llama 3.1's RoPE themselves
        found |= {"rope_scaling": True, "llama3_band": [_bare(given.get(key)) for key in _LLAMA3_BAND]}
    if found.get("rope_scaling") and given.get("scale_factor"):
        found["rope_scaling_factor"] = _bare(given["scale_factor"])
    if saved.get("hybrid_layer_pattern") or saved.get("hybrid_override_pattern"):
        found["is_hybrid_model"] = True
    return found


def _is_doubtful(name: str, value: Any) -> bool:
    return class_of(name) != "respelled" and is_on(value)


def _bare(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_bare, value))
    if isinstance(value, dict | str) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)[:40]
    return value


def _code_named(value: Any) -> str:
    """A function or a class, however a file names it. Bridge saves a spec that was built by its parts."""
    if isinstance(value, dict):
        return _code_named(value.get("_target_", "megatron."))
    return ".".join(map(str, value)) if isinstance(value, list) else str(value)


def _activation(given: Mapping[str, Any]) -> str | None:
    if "swiglu" in given:
        return next((name for flag, name in _ACTIVATIONS.items() if given.get(flag)), "gelu")
    if function := given.get("activation_func"):
        words = _code_named(function)
        return next((name for name in ("silu", "quick_gelu") if name in words), words.rpartition(".")[2][:40])
    if name := given.get("activation"):
        return "silu" if name in ("swiglu", "fast-swiglu") else str(name)[:40]
    return None
