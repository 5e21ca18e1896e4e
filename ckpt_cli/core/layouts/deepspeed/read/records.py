"""A model file and an optimizer shard, with what we need of each picked out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ckpt_cli.core import hints
from ckpt_cli.core.containers.nodes import Instance, TorchTensor
from ckpt_cli.core.containers.plain import integer, version_tuple
from ckpt_cli.core.containers.rebuild import as_shape
from ckpt_cli.core.containers.sniff import Container, sniff
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.containers.zip_reader import root_folder
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.errors import DamagedError, UnsupportedError
from ckpt_cli.core.io.location import COPY_AGAIN, File, Location
from ckpt_cli.core.layouts.deepspeed.tag_files import ranks_in_name, writer_count
from ckpt_cli.core.layouts.reading import read_or_kept

DEEPSPEED_KEYS = frozenset(
    {
        *("module", "buffer_names", "optimizer", "param_shapes", "frozen_param_shapes", "shared_params"),
        *("frozen_param_fragments", "lr_scheduler", "data_sampler", "random_ltd", "skipped_steps"),
        *("sparse_tensor_module_names", "csr_tensor_module_names", "global_steps", "global_samples"),
        *("dp_world_size", "mp_world_size", "checkpoint_parallel_dimensions", "ds_config", "ds_version"),
        *("universal_checkpoint_info", "num_experts", "ds_autoep_layers", "autoep_layers", "folding"),
    }
)
MASTERS_KEY = "single_partition_of_fp32_groups"
STAGE_3_MASTERS_KEY = "fp32_flat_groups"


def read_dict(location: Location, expected: str) -> tuple[File, dict[Any, Any]]:
    file = location.open()
    return file, _dict_in(file, expected)


def _dict_in(file: File, expected: str) -> dict[Any, Any]:
    try:
        saved = read_torch(file)
    except DamagedError as error:
        writers = writer_count(file.location.name) or 1
        if writers == 1 or error.kind != "truncated" or sniff(file) is not Container.TORCH_LEGACY:
            raise
        # Each part follows its own rank's pickle, whose storages are in the order of their addresses.
        message = (
            f"lacks part of its tensors. Unless it was cut short, it is the share of one of {writers:,} fast writers "
            "under a torch.save with the FastPersist patch; such shares are not joined"
        )
        hint = "Keep all the files. In later saves, set `checkpoint.checkpoint_serialization` to true."
        raise UnsupportedError("fast-writer-share", message, file, hint) from None
    if not isinstance(saved, dict):
        raise _wrong_content(file, expected)
    return saved


def require_own_name(file: File) -> None:
    """Under another rank's name, a rank's slices would land in the wrong places, and every checksum would hold."""
    saved_as = f"{root_folder(file)}.pt"
    if ranks_in_name(saved_as) not in (None, ranks_in_name(file.location.name)):
        hint = "Give each file the name that it was saved under. One rank's file cannot stand in for another's."
        raise DamagedError("wrong-rank", f"holds another rank's data: it was saved as {saved_as}", file, hint)


def _wrong_content(file: File, expected: str) -> DamagedError:
    return DamagedError("wrong-content", f"expected {expected}, found another torch file", file, COPY_AGAIN)


def shapes_in(mapping: Any) -> dict[str, Shape]:
    return {name: as_shape(shape) for name, shape in (mapping or {}).items()}


@dataclass(frozen=True)
class ModelFile:
    file: File
    saved: dict[Any, Any]

    @classmethod
    def read(cls, location: Location) -> ModelFile:
        return read_or_kept(location.open(), cls._of)

    @classmethod
    def _of(cls, file: File) -> ModelFile:
        expected = "DeepSpeed's model states, with a `module`"
        saved = _dict_in(file, expected)
        if "module" not in saved:
            raise _wrong_content(file, expected)
        return cls(file, saved)

    def setting(self, *path: str) -> Any:
        """A value of the DeepSpeed config, or None. Old releases saved only the config's path."""
        value = self.saved.get("ds_config")
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def count(self, key: str) -> int | None:
        return integer(self.saved.get(key))

    @property
    def version(self) -> tuple[int, ...]:
        return version_tuple(self.saved.get("ds_version"))

    @cached_property
    def param_shapes(self) -> list[dict[str, Shape]] | None:
        groups = self.saved.get("param_shapes")
        return None if groups is None else [shapes_in(group) for group in groups]

    @property
    def buffer_names(self) -> list[str]:
        return list(self.saved.get("buffer_names") or ())

    @property
    def precision(self) -> str | None:
        if not isinstance(self.saved.get("ds_config"), dict):
            return None
        for key, precision in (("bf16", "bf16"), ("bfloat16", "bf16"), ("fp16", "fp16")):
            if self.setting(key, "enabled") is True:
                return precision
        return "fp32"

    @property
    def expects_shards(self) -> bool:
        optimizer = self.saved.get("optimizer")
        if isinstance(optimizer, dict) and MASTERS_KEY in optimizer:  # BF16_Optimizer without ZeRO
            return True
        return self.param_shapes is not None or bool(self.configured_stage)

    @property
    def configured_stage(self) -> int:
        return (
            1 if self.setting("zero_optimization") is True else integer(self.setting("zero_optimization", "stage")) or 0
        )


@dataclass(frozen=True)
class Shard:
    """One rank's optimizer file. A "flat" is a parameter group, or at stage 3 a sub-group."""

    file: File
    stage: int | None
    """None for BF16_Optimizer. Releases before 0.7.0 say 2 for stage 1 too."""
    partition_counts: list[int]
    masters: list[TorchTensor]
    states: list[Mapping[Any, Any]]
    param_groups: list[dict[Any, Any]]
    step: int | None
    version: Any
    inner: dict[Any, Any]
    """The file's `optimizer_state_dict`."""
    outer: dict[Any, Any]

    @property
    def world_size(self) -> int:
        return max(self.partition_counts)

    @classmethod
    def read(cls, location: Location, keep_all: bool = True) -> Shard:
        """Without `keep_all`, what every rank repeats is dropped: a thousand copies of it add up."""
        expected = "a ZeRO optimizer shard"
        file, outer = read_dict(location, expected)
        require_own_name(file)
        inner = outer.get("optimizer_state_dict")
        if not isinstance(inner, dict):
            raise _wrong_content(file, expected)
        if "local_sub_partitions_of_fp32_groups" in inner:
            raise UnsupportedError(
                "legacy-stage-1",
                "has the legacy stage 1 layout of DeepSpeed before 0.4.0, which is not read",
                file,
                f"{hints.arguments('--without-masters')} takes the 16-bit weights from the model file.",
            )
        stage = integer(inner.get("zero_stage"))
        masters = inner.get(STAGE_3_MASTERS_KEY if stage == 3 else MASTERS_KEY)
        if not isinstance(masters, list) or not all(isinstance(flat, TorchTensor) for flat in masters):
            raise _wrong_content(file, f"{expected} with master weights")
        counts = inner.get("partition_count")
        counts = counts if isinstance(counts, list) and counts else [counts] * max(1, len(masters))
        if not all(type(count) is int and count > 0 for count in counts):
            raise _wrong_content(file, f"{expected} with a partition count")
        optimizer = inner.get("optimizer_state_dict" if stage == 3 else "base_optimizer_state")
        states, groups = _states_by_flat(optimizer, len(masters), stage)
        version = outer.get("ds_version")
        if not keep_all:
            outer = {}
            inner = {key: value for key, value in inner.items() if key != "universal_checkpoint_info"}
        return cls(file, stage, counts, masters, states, groups, step_of(states, groups), version, inner, outer)


def _states_by_flat(
    optimizer: Any, count: int, stage: int | None
) -> tuple[list[Mapping[Any, Any]], list[dict[Any, Any]]]:
    if isinstance(optimizer, list):  # elastic: one dict a group, and no hyperparameters
        return [state or {} for state in optimizer] + [{}] * (count - len(optimizer)), []
    if not isinstance(optimizer, dict):
        return [{}] * count, []
    state, groups = optimizer.get("state") or {}, list(optimizer.get("param_groups") or ())
    keys = [key for group in groups for key in group.get("params", ())]
    if len(keys) != count:
        keys = list(range(count)) if stage == 3 else [next(iter(group.get("params", ())), None) for group in groups]
    return [state.get(key, {}) for key in keys] + [{}] * (count - len(keys)), groups


def step_of(states: Sequence[Mapping[Any, Any]], groups: Sequence[Mapping[Any, Any]]) -> int | None:
    """The optimizer's own count of steps. Old FusedAdam kept it with the hyperparameters."""
    for holder in (*states, *groups):
        if (step := integer(holder.get("step"))) is not None:
            return step
    return None


def loss_scale_in(optimizer: Mapping[Any, Any]) -> float | None:
    scaler = optimizer.get("loss_scaler")
    scale = (scaler.attributes if isinstance(scaler, Instance) else optimizer).get("cur_scale")
    return float(scale) if isinstance(scale, int | float) else None
