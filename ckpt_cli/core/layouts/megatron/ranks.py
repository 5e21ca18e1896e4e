"""Megatron's `torch` format: `mp_rank_TT[_PPP][_EEE]`. Layers and experts count from 0 in each file."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.containers.zip_reader import read_directory
from ckpt_cli.core.errors import CkptError, DamagedError, Problem, UnsupportedError, some_of
from ckpt_cli.core.io.location import COPY_AGAIN, File, Location
from ckpt_cli.core.layouts.layout import Layout, Source
from ckpt_cli.core.layouts.megatron.rank_file import MODEL_FILES, RANK_FOLDER, Grid, Place, RankFile
from ckpt_cli.core.layouts.megatron.records import (
    EMBEDDING,
    FRAMEWORK,
    OUTPUT_LAYER,
    WeightSource,
    run_state,
)
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.layouts.reading import read_each
from ckpt_cli.core.layouts.slices import Slice, agreed
from ckpt_cli.core.table.checkpoint import Checkpoint, Entry, Role, Tensor

_LAYER = re.compile(r"(.*?layers\.)(\d{1,9})(\..*)")
_EXPERT = re.compile(r"(.*\.local_experts\.|.*\.experts\.linear_fc[12]\.(?:weight|bias))(\d{1,9})((?:\..*)?)")
_OPTIMIZER_FILE = "distrib_optim.pt"
_Ranks = Mapping[Place, RankFile]
_Copies = dict[str, dict[int, list[Slice]]]
"""By name in the whole model, then by tensor-parallel rank."""


class MegatronRanks(Layout):
    titles: ClassVar = {"megatron-ranks": "Megatron mp_rank files"}
    instead_of_resizing = "Megatron's tools/checkpoint/convert.py changes its parallel sizes."
    optimizer_keys = ("optimizer",)

    def owns(self, name: str) -> bool:
        return bool(RANK_FOLDER.fullmatch(name))

    def owns_below(self, path: str) -> bool:
        folder, _, name = path.partition("/")
        return self.owns(folder) and name in (*MODEL_FILES, _OPTIMIZER_FILE)

    def left_out_of(self, checkpoint: Checkpoint, path: str) -> Mapping[str, Any] | None:
        return {} if path.endswith(f"/{_OPTIMIZER_FILE}") else None

    def is_inner(self, name: str) -> bool:
        return self.owns(name)

    def recognises(self, folder: Location, files: Sequence[str], folders: Sequence[str]) -> bool:
        """Other programs have such folders too, with other files in them."""
        return any((folder / inner / name).is_file() for inner in filter(self.owns, folders) for name in MODEL_FILES)

    def counters(self, source: Source) -> Any:
        return {}  # the folder's name has the iteration

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        folder = source.location
        if options.key is not None:
            hint = "--key reads one rank's file by itself; give that file's path."
            raise CkptError("usage", "has no keys to choose from", folder, hint)
        grid, ranks = _read_ranks(folder)
        first = next(iter(ranks.values()))
        has_optimizer = all(rank.has_optimizer for rank in ranks.values())
        masters, taken = _masters(ranks, options, has_optimizer)
        copies = _copies(ranks, grid, folder)
        is_tied = {EMBEDDING, OUTPUT_LAYER} <= copies.keys() and _is_tied(first.args)
        for rank, held in copies[OUTPUT_LAYER].items() if is_tied else ():  # the last stage has a copy
            copies[EMBEDDING][rank] += held
        entries: dict[str, Entry] = {}
        for is_expert, size in ((False, grid.tensor), (True, grid.expert_tensor)):
            chosen = {name: held for name, held in copies.items() if bool(_EXPERT.fullmatch(name)) == is_expert}
            tables = [
                {name: _tensor(name, held[rank], masters) for name, held in chosen.items() if rank in held}
                for rank in range(size)
            ]
            entries |= _merged(tables, first.args, options, folder)
        entries = {name: entries[name] for name in copies if name in entries} | entries
        if is_tied and isinstance(embedding := entries.get(EMBEDDING), Tensor):
            entries[OUTPUT_LAYER] = replace(embedding, tied_to=EMBEDDING)
        files, problems = _optimizer_files(ranks) if options.thorough else ([], [])
        return Checkpoint(
            folder,
            "megatron-ranks",
            entries,
            [*(rank.file for rank in ranks.values()), *files],
            client_state=first.saved,
            framework=FRAMEWORK,
            notes=[taken.value] if taken else [],
            problems=problems,
            run=replace(
                run_state(first.saved, has_optimizer, taken),
                has_lost_only_optimizer=bool(problems),
            ),
        )


def _is_tied(args: Mapping[Any, Any]) -> bool:
    return args.get("untie_embeddings_and_output_weights") is False


def _read_ranks(folder: Location) -> tuple[Grid, _Ranks]:
    names = [name for name, listed in folder.listing().items() if listed.is_folder and RANK_FOLDER.fullmatch(name)]
    ranks, problems = read_each({name: folder / name for name in names}, RankFile.read)
    if problems:
        raise DamagedError.of(problems)
    if names != ["mp_rank_00"] and not all(rank.args for rank in ranks.values()):
        message = "has no `args` in its files, so nothing says how many ranks there were"
        raise UnsupportedError(
            "megatron-format", message, folder, "Merge it with the tool of the program that saved it."
        )
    grids = {Grid.of(rank.args, rank.file) for rank in ranks.values()}
    grid = next(iter(grids))
    places = grid.folders()
    if len(grids) > 1 or ranks.keys() - places.keys():
        message = "holds the folders of saves with different parallel sizes"
        raise DamagedError("mixed-world-sizes", message, folder, "Move those of all but one save to another folder.")
    if missing := [name for name in places if name not in ranks]:
        raise DamagedError("missing-mp-rank", f"lacks {some_of(missing)}", folder, COPY_AGAIN)
    steps = {str(rank.saved.get("iteration"))[:40]: name for name, rank in reversed(ranks.items())}
    if len(steps) > 1:
        found = some_of(f"{step} in {name}" for step, name in steps.items())
        raise DamagedError("mixed-steps", f"its files are of different iterations: {found}", folder, COPY_AGAIN)
    # Where one process wrote them all, as Megatron's converter does, the ranks say nothing.
    if len({integer(rank.args.get("rank")) for rank in ranks.values()}) > 1:
        for name, rank in ranks.items():
            if not grid.fits(places[name], rank.args):
                message = f"was saved by rank {integer(rank.args.get('rank'))}, whose folder is another"
                raise DamagedError("wrong-rank", message, rank.file, f"Files were renamed or swapped. {COPY_AGAIN}")
    return grid, {place: ranks[name] for name, place in places.items()}


def _masters(
    ranks: _Ranks, options: ReadOptions, has_optimizer: bool
) -> tuple[dict[TorchTensor, TorchTensor], WeightSource | None]:
    """Those of all ranks or of none. A run in fp32 has no choice of weights."""
    tensors = (each for rank in ranks.values() for chunk in rank.chunks for each in chunk.values())
    if not any(each.dtype.is_floating and each.dtype.itemsize < 4 for each in tensors):
        return {}, None
    if has_optimizer and not options.without_masters:
        found = [rank.masters() if rank.master_groups else None for rank in ranks.values()]
        if None not in found:
            return {weight: master for each in found for weight, master in (each or {}).items()}, WeightSource.MASTERS
    return {}, WeightSource.without_masters(options, has_optimizer)


def _copies(ranks: _Ranks, grid: Grid, folder: Location) -> _Copies:
    """Virtual stages go round the pipeline: all ranks' first chunks come before any second one."""
    copies: _Copies = {}
    before: Counter[str] = Counter()
    args = next(iter(ranks.values())).args
    for virtual in range(max(len(rank.chunks) for rank in ranks.values())):
        for stage in range(grid.pipeline):
            counts: Counter[str] = Counter()
            for place, rank in ((place, rank) for place, rank in ranks.items() if place.pipeline == stage):
                for name, tensor in rank.chunks[virtual].items():
                    if layer := _LAYER.fullmatch(name):
                        counts[layer[1]] = max(counts[layer[1]], int(layer[2]) + 1)
                        name = f"{layer[1]}{before[layer[1]] + int(layer[2])}{layer[3]}"
                    name, number = _among_experts(name, place, grid, rank)
                    copies.setdefault(name, defaultdict(list))[number].append(Slice.whole(rank.file, tensor))
                _require_stage(rank, virtual, stage, grid)
            before += counts
    expected = {integer(args.get(key)) for key in ("num_layers", "decoder_num_layers")} - {None}
    if "decoder.layers." in before and expected and before["decoder.layers."] not in expected:
        message = f"its stages have {before['decoder.layers.']:,} layers, but its `num_layers` is {args['num_layers']}"
        raise DamagedError("mixed-saves", message, folder, COPY_AGAIN)
    return copies


def _require_stage(rank: RankFile, virtual: int, stage: int, grid: Grid) -> None:
    """Even without its rank, a file shows whether it is of the first stage or of the last."""
    names, is_last = rank.chunks[virtual], stage == grid.pipeline - 1
    has_early_end = "decoder.final_layernorm.weight" in names and not is_last
    has_late_start = EMBEDDING in names and stage > 0 and not rank.args.get("mtp_num_layers")
    if (has_early_end or has_late_start) and not rank.args.get("encoder_pipeline_model_parallel_size"):
        message = "holds another pipeline stage than its folder's name says"
        raise DamagedError("wrong-rank", message, rank.file, f"Files were renamed or swapped. {COPY_AGAIN}")


def _among_experts(name: str, place: Place, grid: Grid, rank: RankFile) -> tuple[str, int]:
    """The name with the expert's number in the whole model, and which of the tensor's slices this is."""
    if expert := _EXPERT.fullmatch(name):
        each = rank.args["num_experts"] // grid.expert if place.expert else 0
        return f"{expert[1]}{place.expert * each + int(expert[2])}{expert[3]}", place.tensor % grid.expert_tensor
    if ".mlp.experts." in name and (grid.expert > 1 or grid.tensor > 1):
        message = f"holds several experts in one tensor, {name}, which is not read"
        raise UnsupportedError("moe-layout", message, rank.file, "Save it again with --ckpt-format torch_dist.")
    return name, place.tensor


def _tensor(name: str, copies: Sequence[Slice], masters: Mapping[TorchTensor, TorchTensor]) -> Tensor:
    own, data = copies[0].tensor, agreed(name, copies)
    return (
        Tensor(own.shape, masters[own].data, Role.TRAINABLE, copy=data) if own in masters else Tensor(own.shape, data)
    )


def _merged(
    tables: Sequence[Mapping[str, Tensor]], args: Mapping[Any, Any], options: ReadOptions, folder: Location
) -> Mapping[str, Entry]:
    if len(tables) == 1:
        return tables[0]
    # Every command imports this module, to recognise its files.
    from ckpt_cli.core.layouts.megatron.rules import rules_for
    from ckpt_cli.core.layouts.tensor_parallel.merge import merge, side_by_side
    from ckpt_cli.core.layouts.tensor_parallel.rules_file import UserRules
    from ckpt_cli.core.layouts.tensor_parallel.slices import Slices

    slices = Slices(tables, folder)
    if not options.merge_tensor_parallel:
        return side_by_side(tables)
    return merge(slices, rules_for(slices, args), UserRules(options.tp_rules))


def _optimizer_files(ranks: _Ranks) -> tuple[list[File], list[Problem]]:
    """The distributed optimizer keeps its state in a second file."""

    def read(_: Place, location: Location) -> File:
        if not location.is_file():
            raise DamagedError("missing-file", "is missing; it holds the optimizer's state", location, COPY_AGAIN)
        return read_directory(location.open()).file

    needing = {place: rank for place, rank in ranks.items() if rank.args.get("use_distributed_optimizer")}
    locations = {at: rank.file.location.parent / _OPTIMIZER_FILE for at, rank in needing.items() if rank.has_optimizer}
    files, problems = read_each(locations, read)
    return list(files.values()), problems
