"""Stage 3's model file of each rank. Beyond rank 0's, they matter for their slices of frozen parameters."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, overload

from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.containers.sniff import Container, sniff
from ckpt_cli.core.containers.zip_reader import LocalHeaders, ZipEntry, read_directory
from ckpt_cli.core.data.pieces import Data, Piece, Stripes, Zeros
from ckpt_cli.core.data.tiles import is_row_major
from ckpt_cli.core.dtypes import DType
from ckpt_cli.core.errors import DamagedError, Problem, some_of
from ckpt_cli.core.formatting import ranks_text
from ckpt_cli.core.io.location import File, Location, corrupt
from ckpt_cli.core.layouts.deepspeed import partition
from ckpt_cli.core.layouts.deepspeed.read.module import saved_parameters
from ckpt_cli.core.layouts.deepspeed.read.ranks import MIXED_HINT, RankSet, disagreement
from ckpt_cli.core.layouts.deepspeed.read.records import ModelFile, require_own_name, shapes_in
from ckpt_cli.core.layouts.deepspeed.tag_files import TagFiles, model_file_name
from ckpt_cli.core.layouts.reading import read_each
from ckpt_cli.core.table.checkpoint import Absent, Role, Tensor

_MOST_OUTLINES = 64


@dataclass(frozen=True)
class _Outline:
    """What a model file's pickle says. Ranks mostly have the same pickle, so one parse serves many."""

    global_steps: int | None
    fragments: list[tuple[str, int, DType, int]]  # entry, offset in bytes, dtype, numel


@dataclass(frozen=True)
class _RankModel:
    file: File
    global_steps: int | None
    outline: _Outline | None = None
    records: Sequence[int] = ()  # position, size and CRC of each fragment's entry
    headers: LocalHeaders | None = None
    whole: Sequence[Data] = ()  # the fragments themselves, where there is no outline

    def fragment(self, index: int) -> Data:
        if self.outline is None or self.headers is None:
            return self.whole[index]
        label, offset, dtype, numel = self.outline.fragments[index]
        position, nbytes, crc = self.records[3 * index : 3 * index + 3]
        return Piece(ZipEntry(self.file, position, nbytes, crc, label, self.headers), offset, dtype, numel)


class _Fragments(Sequence[Data]):
    """One frozen parameter's slice on each rank, made when asked for: ranks times tensors are too many."""

    def __init__(self, models: Sequence[_RankModel], index: int) -> None:
        self._models, self._index = models, index

    def __len__(self) -> int:
        return len(self._models)

    @overload
    def __getitem__(self, rank: int) -> Data: ...
    @overload
    def __getitem__(self, rank: slice) -> Sequence[Data]: ...
    def __getitem__(self, rank: Any) -> Any:
        if isinstance(rank, slice):
            return _Fragments(self._models[rank], self._index)
        return self._models[rank].fragment(self._index)


@dataclass
class RankModels:
    frozen: dict[str, Tensor | Absent] = field(default_factory=dict)
    files: list[File] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def read_rank_models(files: TagFiles, ranks: RankSet, thorough: bool) -> RankModels:
    """Damage is raised if frozen parameters need these files, and otherwise only reported."""
    model, world_size = ranks.model, ranks.world_size
    shapes = shapes_in(model.saved.get("frozen_param_shapes"))
    own = model.saved.get("frozen_param_fragments") or {}
    found, placeholders = RankModels(), saved_parameters(ranks) if shapes else {}
    wanted: dict[str, tuple[DType, int]] = {}
    for name, shape in shapes.items():
        fragment, placeholder = own.get(name), placeholders.get(name)
        if not isinstance(fragment, TorchTensor):
            found.frozen[name] = Absent("it is frozen, and its slices were not saved", is_untrained=True)
        elif isinstance(placeholder, TorchTensor) and placeholder.dtype.is_floating > fragment.dtype.is_floating:
            found.frozen[name] = Absent("it is a quantized frozen weight, saved without its scales")
        elif not prod(shape):
            found.frozen[name] = Tensor(shape, Zeros(fragment.dtype, 0), Role.FROZEN)
        elif fragment.shape == shape and isinstance(placeholder, TorchTensor) and placeholder.shape == shape:
            found.frozen[name] = Tensor(shape, fragment.data, Role.FROZEN)  # it was never partitioned
        else:
            wanted[name] = (fragment.dtype, partition.stripe_numel(prod(shape), world_size))

    locations = {rank: each for rank, each in sorted(files.rank_models[ranks.mp_rank].items()) if rank < world_size}
    if missing := [rank for rank in range(world_size) if rank not in locations]:
        names = some_of((model_file_name(files.mp_rank_in_name(ranks.mp_rank, rank), rank) for rank in missing), 2)
        message = f"the model file of {ranks_text(missing)} is missing ({names})"
        hint = "It holds that rank's slices of the frozen parameters." if wanted else "DeepSpeed needs it to resume."
        found.problems.append(Problem("missing-rank", message, str(files.folder), hint))
    if not wanted and not thorough:  # then only what the listing shows to be wrong is opened
        locations = {rank: each for rank, each in locations.items() if not files.sizes[each]}
    outlines: dict[tuple[int, int], _Outline] = {}
    models, problems = read_each(locations, lambda rank, each: _read(each, None if rank else model, wanted, outlines))
    steps = {rank: each.global_steps for rank, each in models.items()}
    mixed = disagreement(steps, "mixed-steps", "model files are from different steps", files.folder)
    found.problems += problems + mixed
    if mixed or (wanted and found.problems):
        raise DamagedError.of(found.problems)
    found.files = [each.file for rank, each in models.items() if rank]
    in_order = list(models.values())
    for index, (name, (_, width)) in enumerate(wanted.items()):
        data = Stripes(_Fragments(in_order, index), 0, width, prod(shapes[name]))
        found.frozen[name] = Tensor(shapes[name], data, Role.FROZEN)
    return found


def _read(
    location: Location,
    model: ModelFile | None,
    wanted: dict[str, tuple[DType, int]],
    outlines: dict[tuple[int, int], _Outline],
) -> _RankModel:
    file = model.file if model else location.open()
    if wanted:
        require_own_name(file)
    directory = read_directory(file) if sniff(file) is Container.TORCH_ZIP else None
    if directory is None or not directory.has_crcs:
        model = model or ModelFile.read(location)
        return _RankModel(file, model.count("global_steps"), whole=[each.data for each in _fragments(model, wanted)])
    pickled = directory.entry("data.pkl")
    outline = outlines.get((pickled.nbytes, pickled.crc or 0))
    if outline is None:
        model = model or ModelFile.read(location)
        fragments = _fragments(model, wanted)
        if not all(is_row_major(each.shape, each.strides) for each in fragments):
            return _RankModel(file, model.count("global_steps"), whole=[each.data for each in fragments])
        places = [(f"data/{t.storage.key}", t.offset * t.dtype.itemsize, t.dtype, t.numel) for t in fragments]
        same = (each for each in list(outlines.values()) if each.fragments == places)
        outline = _Outline(model.count("global_steps"), next((each.fragments for each in same), places))
        if len(outlines) < _MOST_OUTLINES:
            outlines[pickled.nbytes, pickled.crc or 0] = outline
    records = array("Q")
    for label, offset, dtype, numel in outline.fragments:
        entry = directory.entry(label)
        if offset + numel * dtype.itemsize > entry.nbytes:
            raise corrupt(file, f"entry {label} is shorter than its pickle says")
        records.extend((entry.position, entry.nbytes, entry.crc or 0))
    return _RankModel(file, outline.global_steps, outline, records, directory.headers)


def _fragments(model: ModelFile, wanted: dict[str, tuple[DType, int]]) -> list[TorchTensor]:
    saved = model.saved.get("frozen_param_fragments") or {}
    for name, (dtype, width) in wanted.items():
        fragment = saved.get(name)
        if not isinstance(fragment, TorchTensor) or (fragment.dtype, fragment.numel) != (dtype, width):
            message = f"expected {width:,} {dtype} elements of the frozen parameter {name}, found {fragment or 'none'}"
            raise DamagedError("size-mismatch", message, model.file, MIXED_HINT)
    return [saved[name] for name in wanted]
