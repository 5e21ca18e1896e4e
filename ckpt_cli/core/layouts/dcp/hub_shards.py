"""What `HuggingFaceStorageWriter(save_distributed=True)` writes: safetensors files of slices, with their offsets.

Nothing records a tensor's whole shape, or the number of ranks. Without its last rank, a save looks like a smaller one.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, ClassVar

from ckpt_cli.core import limits
from ckpt_cli.core.containers.rebuild import as_shape
from ckpt_cli.core.containers.safetensors_file import parse_json, read_with_metadata
from ckpt_cli.core.errors import CkptError, DamagedError, Problem, some_of
from ckpt_cli.core.formatting import ranks_text
from ckpt_cli.core.io.location import COPY_AGAIN, File, Location, corrupt
from ckpt_cli.core.layouts.layout import Layout, Source
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.layouts.other_steps import nearby_steps, other_step_warnings, spans_of_slices
from ckpt_cli.core.layouts.reading import read_each
from ckpt_cli.core.layouts.slices import Slice, assembled
from ckpt_cli.core.names import EMBEDDING
from ckpt_cli.core.table.checkpoint import Checkpoint, Tensor
from ckpt_cli.core.table.run import Engine, RunState

_SHARD = re.compile(r"shard-(\d{5})-model-(\d{5})-of-(\d{5})\.safetensors")
_OFFSETS = "DCP_SHARDING_INFO"
_HIDDEN_NORM = r"(?:norm|layers\.\d+\.(?:input_layernorm|post_attention_layernorm|attention_norm|ffn_norm))\.weight"


class HubShards(Layout):
    titles: ClassVar = {"dcp-safetensors": "shards of torch's Hugging Face writer"}

    def owns(self, name: str) -> bool:
        return bool(_SHARD.fullmatch(name))

    def recognises(self, folder: Location, files: Sequence[str], folders: Sequence[str]) -> bool:
        """Once they are consolidated beside the shards, the whole files are meant."""
        return self.holds(files) and "model.safetensors.index.json" not in files

    def counters(self, source: Source) -> Any:
        return {}

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        folder = source.location
        if options.key is not None:
            raise CkptError(
                "usage", "has no keys to choose from", folder, "--include and --strip-prefix choose a part."
            )
        names, files, slices = _read_shards(folder)
        tensors = {name: _tensor(name, each, folder) for name, each in slices.items()}
        world_size = max(int(match[1]) for match in names)
        split = [each for each in slices.values() if len(each) > 1]
        # Where ranks are replicas, each writes other tensors, and a lost one takes those with it unseen.
        is_on_every_rank = all(len(each) == world_size for each in split)
        absent = _absent_files(names, world_size)
        _require_every_slice(slices, absent, world_size, folder)
        warnings = other_step_warnings(folder, split, spans_of_slices)
        if absent:
            message = f"has no {some_of(absent)}, and does not record whether those ranks had anything to write there"
            hint = "If they had, the files are lost, and tensors are too short or absent."
            warnings.append(Problem("world-size-unknown", message, str(folder), hint))
        if not (_has_whole_norms(tensors, slices, world_size, folder) and is_on_every_rank):
            _require_no_larger_step(tensors, world_size, folder)
            message = f"does not record its number of ranks, so it is whole only if the run had {world_size:,}"
            hint = "If it had more, the last ranks' files are lost, and tensors are too short or absent."
            warnings.append(Problem("world-size-unknown", message, str(folder), hint))
        return Checkpoint(
            folder,
            "dcp-safetensors",
            tensors,
            files,
            warnings=warnings,
            run=RunState(Engine.TORCH, world_size=world_size),
        )


def _read_shards(folder: Location) -> tuple[list[re.Match[str]], list[File], dict[str, list[Slice]]]:
    names = [match for name in folder.listing() if (match := _SHARD.fullmatch(name))]
    shards, problems = read_each({match[0]: folder / match[0] for match in names}, _read_shard)
    if problems := problems or _missing_files(names, folder):
        raise DamagedError.of(problems)
    slices: dict[str, list[Slice]] = {}
    for _, held in shards.values():
        for name, each in held.items():
            slices.setdefault(name, []).append(each)
    return names, [file for file, _ in shards.values()], slices


def _read_shard(_: str, location: Location) -> tuple[File, dict[str, Slice]]:
    file = location.open()
    tensors, metadata = read_with_metadata(file)
    if not isinstance(metadata, dict) or not isinstance(metadata.get(_OFFSETS), str):
        raise corrupt(file, f"its header has no {_OFFSETS}, which says where its slices belong")
    offsets = parse_json(metadata[_OFFSETS].encode(), file, _OFFSETS)
    return file, {name: Slice(file, as_shape(offsets[name]["saved_offsets"]), each) for name, each in tensors.items()}


def _missing_files(names: Sequence[re.Match[str]], folder: Location) -> list[Problem]:
    """The names count ranks from 1."""
    if len({match[3] for match in names}) > 1:
        return [Problem("mixed-saves", "holds the shards of several saves", str(folder), COPY_AGAIN)]
    ranks, parts = ({int(match[field]) for match in names} for field in (1, 2))
    if lost := [rank - 1 for rank in range(1, max(ranks)) if rank not in ranks]:
        message = f"lacks the files of {ranks_text(lost)}, whose names begin with shard-{lost[0] + 1:05}"
        return [Problem("missing-rank", message, str(folder), COPY_AGAIN)]
    lost_parts = [f"{part:05}" for part in range(1, int(names[0][3]) + 1) if part not in parts]
    message = f"has no rank's file of these parts of the model: {some_of(lost_parts)}"
    return [Problem("missing-shard", message, str(folder), COPY_AGAIN)] if lost_parts else []


def _absent_files(names: Sequence[re.Match[str]], world_size: int) -> list[str]:
    """A rank writes no file of a part that it holds nothing of, as under pipeline parallelism."""
    parts, found = int(names[0][3]), {match[0] for match in names}
    limits.enforce(world_size * parts, limits.RANK_COUNT, "its number of files", None)
    every = product(range(1, world_size + 1), range(1, parts + 1))
    wanted = (f"shard-{rank:05}-model-{part:05}-of-{parts:05}.safetensors" for rank, part in every)
    return [name for name in wanted if name not in found]


def _require_every_slice(
    slices: Mapping[str, Sequence[Slice]], absent: Sequence[str], world_size: int, folder: Location
) -> None:
    """No mesh cuts one tensor over all its ranks, and another over all but one."""
    if world_size < 3 or not any(len(each) == world_size for each in slices.values()):
        return
    for name, each in slices.items():
        if len(each) == world_size - 1 and all(piece.tensor.numel for piece in each):
            part = each[0].file.location.name.partition("-model-")[2]
            if lost := [file for file in absent if file.endswith(part)]:
                message = f"lacks {lost[0]}: {name} has a slice from every other rank"
                raise DamagedError("missing-shard", message, folder, COPY_AGAIN, tensors=[name])


def _require_no_larger_step(tensors: Mapping[str, Tensor], world_size: int, folder: Location) -> None:
    """A run may go on with fewer ranks, but its model does not shrink with them."""
    for other, _ in [] if folder.is_remote else nearby_steps(folder):
        ranks, larger = 0, []
        with contextlib.suppress(CkptError):  # the other step may be damaged, or being deleted
            ranks = max((int(match[1]) for match in map(_SHARD.fullmatch, other.listing()) if match), default=0)
            slices = _read_shards(other)[2] if ranks > world_size else {}
            sizes = {name: _tensor(name, each, other).numel for name, each in slices.items()}
            larger = [name for name, size in sizes.items() if name not in tensors or size > tensors[name].numel]
        if larger:
            message = (
                f"lacks the files from shard-{world_size + 1:05} on: "
                f"{other} has {ranks:,} ranks, and they hold more of {some_of(larger)}"
            )
            raise DamagedError("missing-rank", message, folder, COPY_AGAIN, tensors=larger)


def _tensor(name: str, slices: Sequence[Slice], folder: Location) -> Tensor:
    filled = [each for each in slices if each.tensor.numel] or slices[:1]
    try:
        ends = ([at + size for at, size in zip(each.corner, each.tensor.shape, strict=True)] for each in filled)
        shape = tuple(map(max, zip(*ends, strict=True)))
        return Tensor(shape, assembled(name, shape, filled))
    except ValueError as error:
        message = f"lacks a file, or has another save's: {name} cannot be put together, since {error}"
        raise DamagedError("missing-shard", message, folder, COPY_AGAIN, tensors=[name]) from None


def _has_whole_norms(
    tensors: Mapping[str, Tensor], slices: Mapping[str, Sequence[Slice]], world_size: int, folder: Location
) -> bool:
    """Whether a language model shows that no rank is lost. A norm is cut along the width, and the embedding is not."""
    embedding = next(filter(None, map(EMBEDDING.search, tensors)), None)
    if embedding is None or len(tensors[embedding.string].shape) != 2:
        return False
    width, prefix = tensors[embedding.string].shape[1], embedding.string[: embedding.start()]
    pattern = re.compile(re.escape(prefix) + _HIDDEN_NORM)
    if any(each.corner[1] for each in slices[embedding.string]):
        return False
    norms = [name for name in tensors if pattern.fullmatch(name)]
    if short := [name for name in norms if tensors[name].numel < width]:
        message = (
            f"lacks the files from shard-{world_size + 1:05} on: "
            f"{short[0]} has {tensors[short[0]].numel:,} elements, in a model that is {width:,} wide"
        )
        raise DamagedError("missing-rank", message, folder, COPY_AGAIN, tensors=short)
    # A lost last stage of a pipeline takes the final norm with it.
    has_last_stage = f"{prefix}norm.weight" in tensors
    return world_size > 1 and has_last_stage and any(len(slices[name]) == world_size for name in norms)
