"""One `mp_rank_*` folder: its place among the ranks, its part of the model, and the masters of that part."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckpt_cli.core import limits
from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.dtypes import FLOAT32
from ckpt_cli.core.errors import DamagedError, UnsupportedError
from ckpt_cli.core.io.location import COPY_AGAIN, File, Location
from ckpt_cli.core.layouts.megatron.records import arguments_in, parallel_size
from ckpt_cli.core.layouts.state_dict import unread_tensor
from ckpt_cli.core.layouts.unnamed_masters import name_by_value, possible_parameters
from ckpt_cli.core.stream.engine import Stream
from ckpt_cli.core.table.checkpoint import is_extra_state

RANK_FOLDER = re.compile(r"mp_rank_\d{2,9}(_\d{3,9}){0,2}")
MODEL_FILES = ("model_optim_rng.pt", "model_rng.pt")
_CHUNK = re.compile(r"model(\d{0,4})")
_BY_ITSELF = "--key reads one rank's file by itself. Megatron's tools/checkpoint/convert.py merges them."


class Place(NamedTuple):
    tensor: int
    pipeline: int
    expert: int


@dataclass(frozen=True)
class Grid:
    """The sizes of each kind of parallelism. Experts may be cut over fewer ranks than other layers."""

    tensor: int
    pipeline: int
    expert: int
    expert_tensor: int

    @classmethod
    def of(cls, args: Mapping[Any, Any], file: File) -> Grid:
        tensor, pipeline, expert = (parallel_size(args, axis) for axis in Place._fields)
        grid = cls(tensor, pipeline, expert, integer(args.get("expert_tensor_parallel_size")) or tensor)
        limits.enforce(abs(tensor * pipeline * expert), limits.RANK_COUNT, "its number of ranks", file)
        if min(tensor, pipeline, expert, grid.expert_tensor) < 1 or tensor % grid.expert_tensor:
            message = "cuts its experts over ranks that do not divide its tensor-parallel ranks, which is not read"
            raise UnsupportedError("moe-layout", message, file)
        return grid

    def folders(self) -> dict[str, Place]:
        """Those that a whole save has. The first ranks of each stage write, and tensor ranks count fastest."""
        places = (
            Place(rank % self.tensor, stage, rank // self.expert_tensor % self.expert)
            for stage in range(self.pipeline)
            for rank in range(max(self.tensor, self.expert_tensor * self.expert))
        )
        return {
            f"mp_rank_{each.tensor:02}"
            + f"_{each.pipeline:03}" * (self.pipeline > 1)
            + f"_{each.expert:03}" * (self.expert > 1): each
            for each in places
        }

    def fits(self, place: Place, args: Mapping[Any, Any]) -> bool:
        """Whether the process that saved these arguments had that place."""
        rank, world_size = integer(args.get("rank")) or 0, integer(args.get("world_size"))
        if args.get("use_tp_pp_dp_mapping") or not world_size or world_size % self.pipeline:
            return rank % self.tensor == place.tensor
        stage, within = divmod(rank, world_size // self.pipeline)
        return place == (rank % self.tensor, stage, within // self.expert_tensor % self.expert)


@dataclass(frozen=True)
class RankFile:
    file: File
    saved: Mapping[Any, Any]
    """All but the model and the optimizer."""
    chunks: Sequence[Mapping[str, TorchTensor]]
    """The state dict of each of its virtual stages."""
    has_optimizer: bool
    master_groups: Sequence[Sequence[TorchTensor]]

    @classmethod
    def read(cls, _: str, folder: Location) -> RankFile:
        name = next((name for name in MODEL_FILES if (folder / name).is_file()), None)
        if name is None:
            raise DamagedError("missing-mp-rank", f"has no {MODEL_FILES[0]}", folder, COPY_AGAIN)
        file = (folder / name).open()
        saved = read_torch(file)
        keys = sorted((int(match[1] or 0), match[0]) for key in saved if (match := _CHUNK.fullmatch(str(key))))
        if not keys:
            raise DamagedError("wrong-content", "holds no `model`", file, COPY_AGAIN)
        optimizer = saved.get("optimizer")
        chained = optimizer if isinstance(optimizer, list) else [optimizer]
        groups = [
            group for each in chained if isinstance(each, dict) for group in each.get("fp32_from_fp16_params", ())
        ]
        rest = {key: each for key, each in saved.items() if key != "optimizer" and not _CHUNK.fullmatch(str(key))}
        return cls(file, rest, [_tensors(saved[key], file) for _, key in keys], bool(optimizer), groups)

    @property
    def args(self) -> Mapping[Any, Any]:
        return arguments_in(self.saved)

    def masters(self) -> dict[TorchTensor, TorchTensor] | None:
        """Each 16-bit weight's master. None unless every master rounds to a weight, and that weight is known."""
        if any(master.dtype is not FLOAT32 for group in self.master_groups for master in group):
            return None
        weights = {
            f"{number}.{name}": weight
            for number, chunk in enumerate(self.chunks)
            for name, weight in chunk.items()
            if weight.dtype.itemsize == 2
        }
        found = name_by_value(self.master_groups, possible_parameters(weights))
        if found.changed:
            # A damaged master rounds to no weight either, and must not pass for one without a name.
            with Stream() as stream:
                stream.scan("Checking", [[self.master_groups[g][i].data] for g, i in found.changed], lambda *_: None)
        if found.unresolved or found.changed:
            return None
        masters = {weights[name].identity: self.master_groups[g][i] for (g, i), name in found.names.items()}
        return {weight: masters[weight.identity] for weight in weights.values() if weight.identity in masters}


def _tensors(state_dict: Mapping[Any, Any], file: File) -> dict[str, TorchTensor]:
    """Extra state is each rank's own, such as the history of its fp8 scales, and has no whole."""
    tensors = {}
    for name, value in state_dict.items():
        if isinstance(value, TorchTensor) and not is_extra_state(name):
            tensors[str(name)] = value
        elif value is not None and "_extra_state" not in name:
            reason = unread_tensor(value) or "it is no tensor, as in the nested models from before megatron-core"
            raise UnsupportedError("megatron-format", f"its {name} is not read: {reason}", file, _BY_ITSELF)
    return tensors
