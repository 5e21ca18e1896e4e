"""The files of a tag folder, sorted by what their names say they are."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ckpt_cli.core.io.location import Listed, Location

# Below stage 3 the fast writer appends "-<writer>.<count>". With stock torch, each writer's file is whole.
_WRITER = re.compile(r".*\.pt-\d+\.(\d{1,9})")
_END = r"\.pt(?:-\d+\.\d+)?"
_MODEL = re.compile(rf"(?:zero_pp_rank_(\d{{1,9}})_)?mp_rank_(\d{{1,9}})_model_states{_END}")
_SHARD = re.compile(rf"(bf16_)?zero_pp_rank_(\d{{1,9}})_mp_rank_(\d{{1,9}})_?optim_states{_END}")
_LAYER = re.compile(rf"layer_(\d{{1,9}})(?:-model_(\d{{1,9}}))?-model_states{_END}")
_EXPERT = re.compile(rf"(?:layer_(\d{{1,9}})_)?expert_(\d{{1,9}})_mp_rank_\d+_model_states{_END}")
_EXPERT_OPTIMIZER = re.compile(rf"expp_rank_(\d{{1,9}})_mp_rank_\d+_optim_states{_END}")
UNIVERSAL_FOLDER = "zero"
SWAP_FOLDER = "offloaded_tensors"


def is_tag_file(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (_MODEL, _SHARD, _LAYER, _EXPERT, _EXPERT_OPTIMIZER))


def ranks_in_name(name: str) -> tuple[int, int] | None:
    """The data-parallel and model-parallel rank of a shard, or of a stage 3 model file."""
    if match := _SHARD.fullmatch(name):
        return int(match[2]), int(match[3])
    match = _MODEL.fullmatch(name)
    return (int(match[1]), int(match[2])) if match and match[1] else None


def writer_count(name: str) -> int | None:
    """How many of DeepSpeed's fast writers saved the file, if its name says so."""
    match = _WRITER.fullmatch(name)
    return int(match[1]) if match else None


def model_file_name(mp_rank: int, dp_rank: int | None = None) -> str:
    return f"{'' if dp_rank is None else f'zero_pp_rank_{dp_rank}_'}mp_rank_{mp_rank:02d}_model_states.pt"


def shard_name(mp_rank: int, dp_rank: int, is_bf16: bool) -> str:
    return f"{'bf16_' if is_bf16 else ''}zero_pp_rank_{dp_rank}_mp_rank_{mp_rank:02d}_optim_states.pt"


@dataclass
class TagFiles:
    folder: Location
    folders: Sequence[Location]
    """`folder`, and the other nodes' folders."""
    models: dict[int, Location] = field(default_factory=dict)
    """Below stage 3, by model-parallel rank."""
    rank_models: defaultdict[int, dict[int, Location]] = field(default_factory=lambda: defaultdict(dict))
    """At stage 3, by model-parallel and then data-parallel rank."""
    shards: defaultdict[tuple[int, bool], dict[int, Location]] = field(default_factory=lambda: defaultdict(dict))
    """By model-parallel rank and whether the name starts with `bf16_`, then by data-parallel rank."""
    layers: defaultdict[int, dict[int, Location]] = field(default_factory=lambda: defaultdict(dict))
    """By tensor-parallel rank, then by layer."""
    experts: dict[tuple[int, int], Location] = field(default_factory=dict)
    """By MoE layer and global expert number."""
    expert_optimizers: dict[int, Location] = field(default_factory=dict)
    is_universal: bool = False
    sizes: dict[Location, int] = field(default_factory=dict)
    shadowed: list[Location] = field(default_factory=list)
    """Files that another checkpoint engine, or another number of writers, saved in the place of one that is used."""
    sequence_parallel: int = 1
    """The size of Ulysses' groups, if the file names show them."""

    @property
    def mp_ranks(self) -> set[int]:
        with_models = (mp_rank for mp_rank, models in self.rank_models.items() if models)
        return {*self.models, *with_models, *(mp_rank for (mp_rank, _), shards in self.shards.items() if shards)}

    def mp_rank_in_name(self, mp_rank: int, dp_rank: int) -> int:
        return mp_rank + dp_rank % self.sequence_parallel

    def join_sequence_ranks(self, size: int) -> None:
        """Ulysses' ranks hold ordinary partitions of one model, although they are named as model-parallel ranks."""
        self.sequence_parallel = size
        for mp_rank in self.mp_ranks.intersection(range(1, size)):
            self.models.pop(mp_rank, None)  # another node's copy
            moves = [(self.rank_models[mp_rank], self.rank_models[0])]
            for is_bf16 in [is_bf16 for rank, is_bf16 in self.shards if rank == mp_rank]:
                moves.append((self.shards[mp_rank, is_bf16], self.shards[0, is_bf16]))
            for source, target in moves:
                target.update({rank: source.pop(rank) for rank in list(source) if rank % size == mp_rank})

    def _add(self, location: Location, name: str, listed: Listed) -> None:
        if match := _MODEL.fullmatch(name):
            if match[1] is None:
                kept = self.models.setdefault(int(match[2]), location)
            else:
                kept = self.rank_models[int(match[2])].setdefault(int(match[1]), location)
        elif match := _SHARD.fullmatch(name):
            kept = self.shards[int(match[3]), bool(match[1])].setdefault(int(match[2]), location)
        elif match := _LAYER.fullmatch(name):
            kept = self.layers[int(match[2] or 0)].setdefault(int(match[1]), location)
        elif match := _EXPERT.fullmatch(name):
            kept = self.experts.setdefault((int(match[1] or 0), int(match[2])), location)
        elif match := _EXPERT_OPTIMIZER.fullmatch(name):
            kept = self.expert_optimizers.setdefault(int(match[1]), location)
        else:
            return
        if kept is location:
            self.sizes[location] = listed.nbytes
        elif writer_count(kept.name) != writer_count(name):
            self.shadowed.append(location)


def scan_tag(folder: Location, also: Sequence[Location] = ()) -> TagFiles:
    listings = {each: each.listing() for each in (folder, *also)}
    files = TagFiles(folder, list(listings))

    def lacks_rank_0(each: Location) -> bool:
        return not any((match := _SHARD.fullmatch(name)) and not int(match[2]) for name in listings[each])

    # Every node writes a model file, but only rank 0's names the ties, and its buffers are the ones used.
    for each in sorted(listings, key=lacks_rank_0):
        for name, listed in sorted(listings[each].items()):
            if not listed.is_folder:
                files._add(each / name, name, listed)
    universal = listings[folder].get(UNIVERSAL_FOLDER)
    files.is_universal = universal is not None and universal.is_folder and not files.shards
    return files


def folders_with_ranks(files: TagFiles, mp_rank: int, ranks: Iterable[int]) -> list[Location]:
    """Folders nearby that hold some of `ranks` under this tag's name, as other nodes' disks would."""
    wanted, tag, found = set(ranks), files.folder.name, []
    below: list[str] = []
    ancestor = files.folder
    for _ in range(3):  # node0/tag, node0/run/tag, node0/run/checkpoint-9/tag
        below.insert(0, ancestor.name)
        ancestor = ancestor.parent
        for name, listed in list(ancestor.parent.listing().items())[:1000]:
            if not listed.is_folder or name == ancestor.name:
                continue
            other = ancestor.parent / name
            for part in below:
                other /= part
            if other not in files.folders and other.name == tag and other.is_folder():
                places = ((key[0], rank) for key, shards in scan_tag(other).shards.items() for rank in shards)
                held = {rank for named, rank in places if named == files.mp_rank_in_name(mp_rank, rank)}
                if held & wanted and not held - wanted:
                    found.append(other)
        if found:
            break
    return found
