"""Mixtures of experts, DeepSpeed's own and AutoEP: each expert rank trains, and numbers, its own experts."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.data.pieces import chain
from ckpt_cli.core.errors import DamagedError, Problem, UnsupportedError, some_of
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.io.location import File
from ckpt_cli.core.layouts.deepspeed.read.naming import NamedMasters
from ckpt_cli.core.layouts.deepspeed.read.ranks import MISSING_HINT
from ckpt_cli.core.layouts.deepspeed.read.records import ModelFile, read_dict
from ckpt_cli.core.layouts.deepspeed.read.zero12 import UNKNOWN_SHAPE
from ckpt_cli.core.layouts.deepspeed.tag_files import TagFiles
from ckpt_cli.core.layouts.reading import read_each
from ckpt_cli.core.table import cutting
from ckpt_cli.core.table.checkpoint import Absent, Entry, Tensor

_NUMBERED = re.compile(r"(.*\.?deepspeed_moe\.)(experts\.deepspeed_experts\.)(\d+)(\..*)")
_AUTOEP_FILE_KEY = re.compile(r"(.*\.w[123])\.(\d+)")


def has_experts(files: TagFiles, model: ModelFile) -> bool:
    # Only the MoE writer sets both keys; `num_experts` alone could be client state.
    counts = model.saved.get("num_experts")
    gates = (key for key in model.saved["module"] or () if str(key).endswith("deepspeed_moe.gate.wg.weight"))
    return bool(files.experts or autoep_layers(model) or (counts and any(gates)))


def autoep_layers(model: ModelFile) -> list[dict[str, Any]]:
    return list(model.saved.get("ds_autoep_layers") or model.saved.get("autoep_layers") or ())


def router_aliases(model: ModelFile, keys: Collection[str]) -> list[str]:
    """AutoEP registers each router again under the name that it had, such as `gate`, and lists no tie for it."""
    layers = "|".join(re.escape(layer["expert_key_prefix"].removesuffix("experts")) for layer in autoep_layers(model))
    pattern = re.compile(rf"({layers})(?!router\.|experts\.|shared_experts)[^.]+(\..+)")
    matches = filter(None, map(pattern.fullmatch, keys if layers else ()))
    return [match[0] for match in matches if f"{match[1]}router{match[2]}" in keys]


def leave_out_router_aliases(model: ModelFile, entries: dict[str, Entry]) -> list[Problem]:
    """Stage 3 saves nothing under them, and they are no weights of their own."""
    aliases = [name for name in router_aliases(model, entries) if isinstance(entries[name], Absent)]
    for name in aliases:
        del entries[name]
    message = f"AutoEP's second names for its routers were left out: {folded_text(aliases)}"
    hint = "Nothing is lost: each router's weights are under `router`."
    return [Problem("router-alias", message, str(model.file.location.parent), hint, tuple(aliases))] if aliases else []


def refusal(model: ModelFile, what: str) -> UnsupportedError:
    hint = "Load it with DeepSpeed, and save the weights from the running engine."
    return UnsupportedError("moe-layout", f"holds {what}, which is not read", model.file.location.parent, hint)


class Experts:
    """The saved module with its experts put back, under their global numbers."""

    def __init__(self, files: TagFiles, model: ModelFile, dense: dict[str, Any], in_files: bool) -> None:
        self.files: list[File] = []
        self._stacked = {f"{layer['expert_key_prefix']}.w{n}": layer for layer in autoep_layers(model) for n in "123"}
        self._counts: defaultdict[str, int] = defaultdict(int)
        for layer in autoep_layers(model):
            ranks = (layer.get("expert_placement") or {}).get("ranks", ())
            placed = [expert for rank in ranks for expert in rank["experts"]]
            if placed != sorted(set(placed)) or len({len(rank["experts"]) for rank in ranks}) > 1:
                raise refusal(model, "AutoEP experts that are not dealt out evenly and in order")
        if in_files:
            experts = self._read_files(files, model)
        else:  # stage 3 and universal checkpoints have AutoEP's experts only as masters
            experts = {layer["expert_key_prefix"].removesuffix("experts"): {} for layer in self._stacked.values()}
            for name, layer in self._stacked.items():
                experts[layer["expert_key_prefix"].removesuffix("experts")][name] = None
        self.saved = _with_experts(dense, experts)

    def _read_files(self, files: TagFiles, model: ModelFile) -> dict[str, dict[str, Any]]:
        counts = model.saved.get("num_experts")
        counts = counts if isinstance(counts, list) else [counts or 0]
        if sum(counts) > 1000 * (1 + len(files.experts)) + 100_000:
            raise DamagedError("missing-expert", f"expected {sum(counts):,} expert files", files.folder, MISSING_HINT)
        wanted = [(layer, expert) for layer, count in enumerate(counts) for expert in range(count)]
        if missing := [f"expert {e} of MoE layer {layer}" for layer, e in wanted if (layer, e) not in files.experts]:
            raise DamagedError("missing-expert", f"no file holds {some_of(missing)}", files.folder, MISSING_HINT)
        locations = {key: files.experts[key] for key in wanted or sorted(files.experts)}
        read, problems = read_each(locations, lambda _, each: read_dict(each, "an expert's weights"))
        if problems:
            raise DamagedError.of(problems)
        by_layer: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        slices: defaultdict[str, list[TorchTensor]] = defaultdict(list)
        for file, entries in read.values():
            self.files.append(file)
            for key, value in entries.items():
                if match := _NUMBERED.fullmatch(key):
                    by_layer[match[1]][key] = value
                    self._counts[match[1]] = max(self._counts[match[1]], int(match[3]) + 1)
                elif (match := _AUTOEP_FILE_KEY.fullmatch(key)) and match[1] in self._stacked:
                    slices[match[1]].append(value)
                else:
                    raise refusal(model, f"an expert entry of an unknown form ({key})")
        for name, parts in slices.items():
            stack = TorchTensor.of(chain([part.data for part in parts]), (len(parts), *parts[0].shape))
            by_layer[self._stacked[name]["expert_key_prefix"].removesuffix("experts")][name] = stack
        return by_layer

    def gather(self, size: int, read: Callable[[int, Mapping[str, Any]], NamedMasters]) -> NamedMasters:
        """Join what `read(expert rank, the module as that rank has it)` gives, over `size` expert ranks."""
        found = NamedMasters()
        stacks: defaultdict[str, list[Tensor]] = defaultdict(list)
        for rank in range(size):
            local = read(rank, self._as_seen_by(rank, size))
            renamed = NamedMasters(warnings=local.warnings)
            for name, master in local.tensors.items():
                if name in self._stacked:
                    stacks[name].append(master)
                elif match := _NUMBERED.fullmatch(name):
                    number = rank * (self._counts[match[1]] // size) + int(match[3])
                    renamed.tensors[f"{match[1]}{match[2]}{number}{match[4]}"] = master
                else:
                    renamed.tensors[name] = master
            found.add(renamed)
        for name, parts in stacks.items():
            if len(parts) != size:
                raise ValueError(f"only {len(parts)} of {size} expert ranks have {name}")
            found.tensors[name] = _joined(parts)
        return found

    def is_expert(self, name: str) -> bool:
        return name in self._stacked or _NUMBERED.fullmatch(name) is not None

    def _as_seen_by(self, rank: int, size: int) -> dict[str, Any]:
        local = {}
        for name, value in self.saved.items():
            if name in self._stacked and isinstance(value, TorchTensor):
                share = value.numel // size
                shape = (value.shape[0] // size, *value.shape[1:])
                if not value.shape[0] % size:
                    local[name] = TorchTensor.of(value.data.slice(rank * share, (rank + 1) * share), shape)
            elif match := _NUMBERED.fullmatch(name):
                owner, number = divmod(int(match[3]), max(1, self._counts[match[1]] // size))
                if owner == rank:
                    local[f"{match[1]}{match[2]}{number}{match[4]}"] = value
            else:
                local[name] = value
        return local


def _joined(parts: Sequence[Tensor]) -> Tensor:
    if parts[0].shape == UNKNOWN_SHAPE:
        return cutting.rearranged(parts, UNKNOWN_SHAPE, chain)
    return cutting.join(parts, 0)


def _with_experts(dense: dict[str, Any], experts: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """Each layer's experts go after that layer's last dense key, which is its gate."""
    last_keys = {}
    for key in dense:
        for end in (index + 1 for index, letter in enumerate(key) if letter == "."):
            if key[:end] in experts:
                last_keys[key[:end]] = key
    after: defaultdict[str | None, dict[str, Any]] = defaultdict(dict)
    for prefix, entries in experts.items():
        after[last_keys.get(prefix)].update(entries)
    merged = {}
    for key, value in dense.items():
        merged[key] = value
        merged.update(after.get(key, {}))
    return merged | after[None]
