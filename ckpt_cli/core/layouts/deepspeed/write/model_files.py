"""The model files of the new tag: one below stage 3, and one for each rank at stage 3."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from ckpt_cli.core.containers.nodes import Ordered, Size, TorchTensor
from ckpt_cli.core.containers.torch_writer import torch_file
from ckpt_cli.core.containers.zip_reader import is_one_archive, read_directory
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.deepspeed import partition
from ckpt_cli.core.layouts.deepspeed.read import moe
from ckpt_cli.core.layouts.deepspeed.read.module import saved_parameters
from ckpt_cli.core.layouts.deepspeed.read.ranks import RankSet
from ckpt_cli.core.layouts.deepspeed.read.records import MASTERS_KEY, ModelFile
from ckpt_cli.core.layouts.deepspeed.tag_files import TagFiles, model_file_name
from ckpt_cli.core.layouts.deepspeed.write.flats import Sliced
from ckpt_cli.core.layouts.deepspeed.write.groups import SourceGroup, experts_come_last, module_of
from ckpt_cli.core.layouts.deepspeed.write.module import flat_views, keys_of_module, placeholders, with_parameters
from ckpt_cli.core.layouts.deepspeed.write.options import ResizeRemarks
from ckpt_cli.core.layouts.deepspeed.write.shards import Shards
from ckpt_cli.core.layouts.deepspeed.write.target import Target
from ckpt_cli.core.stream.output import OutputFile
from ckpt_cli.core.table.checkpoint import Tensor

_SHAPES, _FRAGMENTS = "frozen_param_shapes", "frozen_param_fragments"


def resized(saved: Mapping[Any, Any], target: Target, replica: int = 0) -> dict[Any, Any]:
    """A model file's content, with every record of the world size and the stage brought up to date.

    `replica` is the rank's place among those that hold the same experts.
    """
    new = {**saved, "dp_world_size": target.world_size}
    if "ds_config" in saved:
        new["ds_config"] = target.config(saved["ds_config"])
    if isinstance(info := saved.get("universal_checkpoint_info"), dict):
        new["universal_checkpoint_info"] = info | _autoep_layers(info, target.world_size, replica)
    return new | _autoep_layers(saved, target.world_size, replica)


def _autoep_layers(holder: Mapping[Any, Any], world_size: int, replica: int) -> dict[str, Any]:
    def moved(layer: dict[str, Any]) -> dict[str, Any]:
        if "expert_data_parallel_rank" not in layer:
            return layer
        replicas = world_size // layer["ep_size"]
        return layer | {"expert_data_parallel_rank": replica, "expert_data_parallel_world_size": replicas}

    return {key: list(map(moved, holder[key])) for key in ("ds_autoep_layers", "autoep_layers") if holder.get(key)}


def _checksums(location: Location) -> object:
    """Equal for two files whose entries all have the same sizes and CRCs."""
    file = location.open()
    if not is_one_archive(file) or not (directory := read_directory(file)).has_crcs:
        return location
    digest = hashlib.sha256()
    for name, (_, nbytes, crc) in directory.records.items():
        digest.update(b"" if name.startswith(".") else f"{name} {nbytes} {crc},".encode())  # not the save's random id
    return digest.digest()


class ResizedModelFiles:
    """The model files of one model-parallel rank."""

    def __init__(
        self,
        tag: TagFiles,
        ranks: RankSet,
        groups: Sequence[SourceGroup],
        shards: Shards,
        target: Target,
        remarks: ResizeRemarks,
    ) -> None:
        self._tag, self._ranks, self._target, self._remarks = tag, ranks, target, remarks
        self._has_experts = moe.has_experts(tag, ranks.model)
        self._saved, self._saved_parameters = module_of(ranks), saved_parameters(ranks)
        self._last: tuple[object, OutputFile] | None = None
        self._module_keys = module_keys = keys_of_module(tag, ranks, groups)
        self._trained = [name for group in groups for name in group.parameters]
        sizes = {len(group.copies) for group in groups} - {1}
        self._expert_parallel = max(sizes, default=1)
        if ranks.is_stage_3 and sizes and (len(sizes) > 1 or any(".experts." in name for name in module_keys.frozen)):
            raise remarks.refusal("expert-parallel", "has frozen experts, or several expert sizes, at stage 3")
        self._refuse_lost()
        self.frozen = {**module_keys.frozen, **self._taken_as_frozen()}
        self._changes = self._module_changes(shards)
        saved = ranks.model.saved
        if saved.get("param_shapes") is not None:
            self._changes["param_shapes"] = shards.param_shapes
        if isinstance(saved.get("optimizer"), dict) and MASTERS_KEY in saved["optimizer"]:
            self._changes["optimizer"] = shards.optimizer(0)  # BF16_Optimizer without ZeRO
        self._has_ties = bool((saved | self._changes).get("shared_params"))
        self._checksums = cache(_checksums)
        # DeepSpeed looks every frozen parameter up in the list, and our reader takes None for a save that
        # left them out. Where the source cannot tell which it was, the keys are left out, which suits both.
        self._is_unsure = ranks.stage == 1 < target.stage and not self.frozen and saved.get(_SHAPES) is None

    @property
    def count(self) -> int:
        return self._target.world_size if self._target.stage == 3 else 1

    def file(self, folder: str, rank: int) -> OutputFile:
        name = f"{folder}/{model_file_name(self._ranks.mp_rank, rank if self._target.stage == 3 else None)}"
        ranks, data_first, size = self._ranks, experts_come_last(self._ranks), self._expert_parallel
        expert_rank, replica = partition.expert_place(self._target.world_size, size, rank, data_first)
        # Buffers and client state may differ between ranks, so each keeps its own. A new one takes the first's.
        team = partition.expert_shards(ranks.world_size, size, expert_rank, data_first)
        donor = team[replica if replica < len(team) else 0] if ranks.is_stage_3 else 0
        # Mostly they do not differ, and parsing and laying out a file takes seconds for 100,000 tensors.
        source = self._tag.rank_models[ranks.mp_rank][donor] if donor else ranks.model.file.location
        content = self._checksums(source)
        key = content, rank if self.frozen or self._has_experts else bool(rank and self._has_ties)
        if self._last is None or self._last[0] != key:
            self._last = None
            is_first = content == self._checksums(ranks.model.file.location)
            self._last = key, self._lay_out(name, ranks.model if is_first else ModelFile.read(source), rank, replica)
        return replace(self._last[1], name=name)

    def _lay_out(self, file_name: str, model: ModelFile, rank: int, replica: int) -> OutputFile:
        is_stage_3 = self._target.stage == 3
        saved = resized(model.saved, self._target, replica) | self._changes
        if is_stage_3 and self.frozen:
            saved[_FRAGMENTS] = Ordered((name, self._fragment(name, each, rank)) for name, each in self.frozen.items())
        if rank and saved.get("shared_params"):
            saved["shared_params"] = {}  # only rank 0 lists ties
        if self._is_unsure:
            saved = {key: value for key, value in saved.items() if key not in (_SHAPES, _FRAGMENTS)}
        weights = [*(saved.get(_FRAGMENTS) or {}).values()]
        weights += [self._saved[key] for key in self._module_keys.unowned if not is_stage_3]
        watched = {each.storage: "frozen" for each in weights if each.numel == each.typed.numel}
        return torch_file(file_name, saved, watched, records_name=bool(self.frozen))

    def _fragment(self, name: str, tensor: Tensor, rank: int) -> TorchTensor:
        saved = self._saved_parameters.get(name)
        if self._ranks.is_stage_3 and tensor.numel and saved is not None and saved.shape == tensor.shape:
            return TorchTensor.of(tensor.data, tensor.shape)  # it was never partitioned
        return TorchTensor.of(Sliced([tensor.data], self._target.world_size).of_rank(rank))

    def _refuse_lost(self) -> None:
        lost, remarks = list(self._module_keys.lost), self._remarks
        if not lost or not self._ranks.is_stage_3:
            return
        message = f"holds no usable values for {folded_text(lost)}: {self._module_keys.lost[lost[0]].reason}"
        if self._module_keys.has_lost_fragments:
            raise remarks.refusal("missing-weights", message, tensors=lost)
        if self._target.stage < 3:
            raise remarks.refusal("missing-weights", message, "It can stay at stage 3.", lost)
        remarks.notes.append(f"{remarks.folder}: {message}. As with the source, the new run keeps its own values.")

    def _taken_as_frozen(self) -> Mapping[str, Tensor]:
        """Stage 1 lists no frozen parameters, so whatever is neither trained nor a buffer is taken for one."""
        ranks, stage, unowned = self._ranks, self._target.stage, self._module_keys.unowned
        if not unowned or ranks.is_stage_3 or stage in (1, ranks.stage):
            return {}
        saved, names = ranks.model.saved, list(unowned)
        lists_frozen = saved.get(_SHAPES) is not None or (ranks.stage == 2 and _SHAPES in saved)
        has_own_names = all(self._module_keys.keys.get(name, [None])[0] == name for name in self._trained)
        can_list = has_own_names and not self._has_experts and ranks.model.version >= (0, 9, 1)
        if stage == 2:
            return unowned if can_list and not lists_frozen else {}
        if lists_frozen or not can_list:
            reason = (
                "they are neither frozen nor in the optimizer, and stage 3 loads no other parameters"
                if lists_frozen
                else "stage 3 loads frozen parameters by names that this checkpoint does not give"
            )
            message = f"cannot take {folded_text(names)} to stage 3: {reason}"
            raise self._remarks.refusal("stage-change", message, "Stages 1 and 2 can load them.", names)
        if filled := [name for name in names if unowned[name].numel]:
            message = (
                f"the optimizer has no state for {folded_text(filled)}, which would be written as frozen parameters"
            )
            hint = "Stage 3 loads them only if the new run sets their `requires_grad` to False."
            self._remarks.warn("taken-as-frozen", message, hint, filled)
        return unowned

    def _module_changes(self, shards: Shards) -> dict[str, Any]:
        ranks, module_keys, saved = self._ranks, self._module_keys, self._saved
        changes: dict[str, Any] = {}
        parameters: dict[str, TorchTensor] = {}
        if self._target.stage == 3 and not ranks.is_stage_3:
            parameters = placeholders(saved, module_keys)
            changes["shared_params"] = {key: name for name, keys in module_keys.keys.items() for key in keys[1:]}
        for flat in shards.flats:
            if ranks.is_stage_3 or flat.names != flat.group.saved_flats[0]:
                parameters |= flat_views(saved, module_keys, flat, from_masters=ranks.is_stage_3)
        if self._target.stage < 3 and (ranks.is_stage_3 or len(self.frozen) > len(module_keys.frozen)) and self.frozen:
            whole = {name: TorchTensor.of(each.data, each.shape) for name, each in self.frozen.items()}
            changes[_FRAGMENTS] = Ordered(whole)
            parameters |= whole
        if len(self.frozen) > len(module_keys.frozen):
            changes[_SHAPES] = Ordered((name, Size(each.shape)) for name, each in self.frozen.items())
        if parameters:
            # A whole weight does not load over a placeholder, nor a placeholder over a weight.
            without = module_keys.left_over if ranks.is_stage_3 != (self._target.stage == 3) else ()
            changes["module"] = with_parameters(ranks, module_keys, parameters, without)
        return changes
