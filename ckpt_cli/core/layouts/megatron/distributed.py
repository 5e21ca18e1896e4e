"""`torch_dist`: a distributed checkpoint in which like layers, and then experts, are stacked on leading axes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain as chained
from typing import Any, ClassVar

from ckpt_cli.core.containers.safetensors_file import parse_json
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.containers.zip_reader import ZipDirectory, is_one_archive, read_directory
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.errors import CkptError, DamagedError, Problem, UnsupportedError, if_readable
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.io.location import COPY_AGAIN, File, Location
from ckpt_cli.core.layouts.dcp.layout import Dcp, nested_table
from ckpt_cli.core.layouts.dcp.stored import METADATA, Stored
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.layouts.megatron.masters import MASTER, weights_in
from ckpt_cli.core.layouts.megatron.names import OPTIMIZER, STACKED, is_known_part, is_weight, on_one_rank
from ckpt_cli.core.layouts.megatron.records import (
    FRAMEWORK,
    WeightSource,
    arguments_in,
    run_state,
)
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.table.checkpoint import Checkpoint, Role

_MARK, _COMMON = "metadata.json", "common.pt"
_COMMON_ITEM = "common_state/shard_0_1"  # in place of the file, after megatron-core 0.16
_BUCKET = ".bucket_idx_"
_PADDING_NUMEL = 64  # a smaller chunk of a bucket may be the padding between two parameters, which is never initialised
_WITH_OPTIMIZER = ("optimizer", "lr_scheduler", "rng_state", "content_metadata")
_CUT_UP = re.compile(r".*\.(weight|bias)\.\w+")


class MegatronDistributed(Dcp):
    titles: ClassVar = {"megatron-dist": "Megatron torch_dist"}
    instead_of_resizing = "Megatron cuts this format anew as it loads it."

    def recognises(self, folder: Location, files: Sequence[str], folders: Sequence[str]) -> bool:
        marks = {_MARK, _COMMON}.intersection(files)
        return len(marks) == 2 or (bool(marks) and self.holds(files))

    def owns_below(self, path: str) -> bool:
        return path in (_MARK, _COMMON) or super().owns_below(path)

    def left_out_of(self, checkpoint: Checkpoint, path: str) -> Mapping[str, Any] | None:
        if path != METADATA:
            return super().left_out_of(checkpoint, path)
        stored = Stored(checkpoint.location)
        return {
            name: stored.tensor(name) if stored.is_tensor(name) else stored.value(name)
            for name in stored.names
            if not OPTIMIZER.match(name) and name != _COMMON_ITEM
            if "_extra_state" in name or not stored.is_tensor(name)
        }

    def state_folder(self, folder: Location) -> Checkpoint:
        stored = Stored(folder)
        _, files, problems = _common_state(stored)
        if _backend(folder) is None:
            problems.append(_lost_mark(folder))
        if problems:
            raise DamagedError.of(problems)
        return Checkpoint(folder, "megatron-dist", {}, [*stored.files, *files])

    def holds_optimizer(self, folder: Location) -> bool:
        stored = Stored(folder)
        return any(map(OPTIMIZER.match, stored.names)) or bool(_common_state(stored)[0].get("optimizer"))

    def beside_optimizer(self, folder: Location) -> list[str]:
        """The scheduler and the random state are of no use without the optimizer."""
        stored = Stored(folder)
        saved, _, problems = _common_state(stored)
        if problems:
            raise DamagedError.of(problems)
        items = [name for name in stored.names if not OPTIMIZER.match(name) and name != _COMMON_ITEM]
        return [str(name) for name in (*items, *saved) if str(name).partition("/")[0] not in _WITH_OPTIMIZER]

    def counters(self, source: Source) -> Any:
        common = source.location / _COMMON
        return read_torch(common.open()) if common.is_file() else {}

    def archives(self, checkpoint: Checkpoint) -> Iterator[ZipDirectory]:
        whole = [file for file in checkpoint.files if file.location.name == _COMMON and is_one_archive(file)]
        return chained(super().archives(checkpoint), map(read_directory, whole))

    def optimizer_state(self, checkpoint: Checkpoint) -> Iterator[Data]:
        if checkpoint.layout != "megatron-dist":
            yield from super().optimizer_state(checkpoint)
            return
        stored = Stored(checkpoint.location)
        for name in stored.names:
            if OPTIMIZER.match(name) and not MASTER.fullmatch(name):
                least = _PADDING_NUMEL if _BUCKET in name else 0
                yield from (chunk for chunk in stored.floating_chunks(name) if chunk.numel >= least)

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        folder = source.location
        backend = _backend(folder)
        if backend not in (None, "torch_dist"):
            hint = "Load it in Megatron, and save it again with --ckpt-format torch_dist."
            raise UnsupportedError("megatron-format", f"is in Megatron's {backend!s:.40} format", folder, hint)
        stored = Stored(folder)
        is_megatrons = backend is not None or any("/shard_" in name or STACKED.match(name) for name in stored.names)
        if not is_megatrons:  # some other program's file of the same name
            return nested_table(stored, options)
        if options.key is not None:
            raise CkptError(
                "usage", "has no keys to choose from", folder, "--include and --strip-prefix choose a part."
            )
        saved, files, problems = _common_state(stored)
        if backend is None:
            problems.append(_lost_mark(folder))
        tensors = [name for name in stored.names if stored.is_tensor(name)]
        names = [name for name in tensors if is_weight(name)]
        if not names:
            raise CkptError("no-weights", "holds no model weights", folder)
        if cut_up := [name for name in names if _CUT_UP.fullmatch(name) and not is_known_part(name)]:
            message = f"holds parameters in named parts, as of Mamba layers, which are not read: {folded_text(cut_up)}"
            raise UnsupportedError("megatron-format", message, folder, "Convert it with Megatron's own tools.")
        has_optimizer = any(map(OPTIMIZER.match, stored.names))
        apart = None if has_optimizer else options.optimizer_folder
        optimizer = None if options.without_masters else _stored_if_whole(apart) if apart else stored
        weights, taken = weights_in(stored, names, optimizer), None
        if optimizer is not None and any(each.role is Role.TRAINABLE for each in weights.values()):
            taken = WeightSource.MASTERS
            files += optimizer.files if apart else []
        elif any(each.dtype.itemsize < 4 for each in weights.values()):
            taken = WeightSource.without_masters(options, has_optimizer or apart is not None)
            if optimizer is None and not options.without_masters:
                taken = WeightSource.MASTERS_DAMAGED
        return Checkpoint(
            folder,
            "megatron-dist",
            on_one_rank(weights, arguments_in(saved), folder),
            [*stored.files, *files],
            client_state=saved,
            framework=FRAMEWORK,
            notes=[taken.value] if taken else [],
            warnings=stored.stray_file_warnings(names),
            problems=problems,
            run=replace(run_state(saved, has_optimizer, taken), has_lost_weight_files=bool(problems)),
        )


def _lost_mark(folder: Location) -> Problem:
    return Problem("missing-file", f"{_MARK} is missing", str(folder), COPY_AGAIN)


def _backend(folder: Location) -> Any:
    mark = folder / _MARK
    return parse_json(mark.read_whole(), mark, "content").get("sharded_backend") if mark.is_file() else None


def _common_state(stored: Stored) -> tuple[Mapping[Any, Any], list[File], list[Problem]]:
    """The arguments and the iteration. The weights can be had without them."""
    common = stored.folder / _COMMON
    if _COMMON_ITEM in stored.names:
        return dict(stored.value(_COMMON_ITEM)[0]), [], []
    if not common.is_file():
        return {}, [], [Problem("missing-file", f"{_COMMON} is missing", str(stored.folder), COPY_AGAIN)]
    try:
        return dict(read_torch(file := common.open())), [file], []
    except DamagedError as error:
        return {}, [], list(error.problems)


def _stored_if_whole(folder: Location) -> Stored | None:
    """The judge of the save reports the damage."""
    with if_readable():
        return Stored(folder)
    return None
