"""Loads what one model-parallel rank saved, and proves that it is one whole, consistent set."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from ckpt_cli.core import hints, limits
from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.containers.plain import integer, plain
from ckpt_cli.core.errors import DamagedError, Problem, if_readable, some_of
from ckpt_cli.core.formatting import counted, ranks_text
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.kinds import ProblemKind
from ckpt_cli.core.layouts.deepspeed.read.records import ModelFile, Shard
from ckpt_cli.core.layouts.deepspeed.tag_files import (
    TagFiles,
    folders_with_ranks,
    model_file_name,
    shard_name,
    writer_count,
)
from ckpt_cli.core.layouts.reading import read_each

MISSING_HINT = "The save or a copy was cut short. Copy the missing files here, or use an earlier tag."
MIXED_HINT = "The folder holds files of more than one save. Use another tag, or put back the files of one save."
_ULYSSES_NAMES_RANKS_UNTIL = (0, 19, 6)


@dataclass
class RankSet:
    mp_rank: int
    model: ModelFile
    is_stage_3: bool
    shards: list[Shard] = field(default_factory=list)
    """By data-parallel rank. Empty without ZeRO."""
    warnings: list[Problem] = field(default_factory=list)
    parameters: Mapping[str, TorchTensor] | None = None
    """Kept by `saved_parameters`."""

    @property
    def world_size(self) -> int:
        return len(self.shards) or self.model.count("dp_world_size") or 1

    @property
    def placeholder(self) -> tuple[int] | None:
        """The shape that stage 3 saves in place of a parameter."""
        return ((1,) if self.model.version < (0, 6) else (0,)) if self.is_stage_3 else None

    @property
    def stage(self) -> int:
        configured = self.model.configured_stage
        if self.is_stage_3:
            return 3
        if not self.shards or self.shards[0].stage is None:
            return configured
        return configured if configured in (1, 2) and self.model.version < (0, 7) else self.shards[0].stage


def load_rank_sets(files: TagFiles, with_shards: bool = True) -> list[RankSet]:
    """One for each model-parallel rank."""
    present = files.mp_ranks
    sets: list[RankSet] = []
    problems: list[Problem] = []
    mp_rank, count = 0, len(present) or 1
    while mp_rank < count and files.sequence_parallel == 1:
        try:
            if mp_rank and mp_rank not in present:
                absent = [rank for rank in range(mp_rank, count) if rank not in present]
                if not any(problem.kind == "missing-mp-rank" for problem in problems):
                    message = f"expected {count} model-parallel ranks, found no file of {ranks_text(absent)}"
                    problems.append(Problem("missing-mp-rank", message, str(files.folder), MISSING_HINT))
            else:
                sets.append(_load_rank_set(files, mp_rank, with_shards))
                if len(sets) == 1:
                    count = sets[0].model.count("mp_world_size") or count
                    limits.enforce(count, limits.RANK_COUNT, "the number of model-parallel ranks", files.folder)
        except DamagedError as error:
            problems += error.problems
        mp_rank += 1
    steps = {each.mp_rank: each.model.count("global_steps") for each in sets}
    problems += disagreement(steps, "mixed-steps", "model-parallel ranks are from different steps", files.folder)
    if problems:
        raise DamagedError.of(problems)
    if surplus := sorted(rank for rank in files.mp_ranks if rank >= count):
        sets[0].warnings.append(_surplus(files, f"the files of model-parallel {ranks_text(surplus)}"))
    if files.shadowed:
        sets[0].warnings.append(_surplus(files, some_of((each.name for each in files.shadowed), 2)))
    return sets


def fast_writer_names(files: TagFiles, model: ModelFile) -> list[Problem]:
    if not writer_count(model.file.location.name):
        return []
    message = "has the file names of DeepSpeed's fast writer, which `load_checkpoint` does not find"
    hint = "To resume, end each name at `.pt`. Where that makes two names equal, take the one with `.pt-0.`."
    return [Problem("fast-writer-names", message, str(files.folder), hint)]


def _load_rank_set(files: TagFiles, mp_rank: int, with_shards: bool) -> RankSet:
    problems: list[Problem] = []
    model, is_stage_3 = None, _is_stage_3(files, mp_rank)
    location = files.rank_models[mp_rank].get(0) if is_stage_3 else files.models.get(mp_rank)
    if location is None:
        name = model_file_name(mp_rank, 0 if is_stage_3 else None)
        message = f"the model file of rank 0, {name}, is missing; it names the parameters"
        problems.append(Problem("missing-model-file", message, str(files.folder), MISSING_HINT))
    else:
        try:
            model = ModelFile.read(location)
        except DamagedError as error:
            problems += error.problems
    if mp_rank == 0:
        files.join_sequence_ranks(_sequence_parallel_size(files, model))
    shards: list[Shard] = []
    warnings: list[Problem] = []
    named = {is_bf16: found for (rank, is_bf16), found in files.shards.items() if rank == mp_rank}
    has_own_optimizer = model is not None and not model.expects_shards and model.saved.get("optimizer") is not None
    if has_own_optimizer and named and not is_stage_3:
        warnings.append(_surplus(files, "the ZeRO shards"))
    elif with_shards and (named or is_stage_3 or (model is not None and model.expects_shards)):
        try:
            shards = _load_shards(files, mp_rank, model, named, is_stage_3, warnings)
        except DamagedError as error:
            problems += error.problems
    if problems or model is None:
        raise DamagedError.of(problems)
    if files.rank_models[mp_rank] and mp_rank in files.models:
        warnings.append(_surplus(files, "the model files of another stage"))
    return RankSet(mp_rank, model, is_stage_3, shards, warnings)


def _sequence_parallel_size(files: TagFiles, model: ModelFile | None) -> int:
    """Ulysses put each rank's place in its group where the model-parallel rank belongs, and recorded no size."""
    if model and (model.count("mp_world_size") != 1 or model.version >= _ULYSSES_NAMES_RANKS_UNTIL):
        return 1
    places = {(rank, mp_rank) for (mp_rank, _), shards in files.shards.items() for rank in shards}
    places |= {(rank, mp_rank) for mp_rank, models in files.rank_models.items() for rank in models}
    world_size = (model and model.count("dp_world_size")) or 1 + max(places, default=(0,))[0]
    limits.enforce(world_size, limits.RANK_COUNT, "the number of ranks", files.folder)
    places = {place for place in places if place[0] < world_size}
    highest = max((mp_rank for _, mp_rank in places), default=0)
    configured = (model and integer(model.setting("sequence_parallel_size"))) or 1
    sizes = range(highest + 1, world_size + 1) if highest and configured <= 1 else [max(configured, 1)]
    for size in sizes:
        if places and not (model and world_size % size) and all(rank % size == mp_rank for rank, mp_rank in places):
            return size
    if highest and configured > 1:
        message = "holds shards that are named for sequence parallelism, and others that are not"
        raise DamagedError("mixed-saves", message, files.folder, MIXED_HINT)
    return 1


def _is_stage_3(files: TagFiles, mp_rank: int) -> bool:
    """Model files say so by their names. If both kinds are here, or neither, a shard decides."""
    if bool(files.rank_models[mp_rank]) != (mp_rank in files.models):
        return mp_rank not in files.models
    stages = set()
    for (rank, _), shards in files.shards.items():
        with contextlib.suppress(DamagedError):
            if rank == mp_rank:
                stages.add(Shard.read(shards[min(shards)]).stage == 3)
    if mp_rank in files.models and (len(stages) != 1 or not ModelFile.read(files.models[mp_rank]).expects_shards):
        raise DamagedError("mixed-stages", "holds the model files of two ZeRO stages", files.folder, MIXED_HINT)
    return True in stages


def _load_shards(
    files: TagFiles,
    mp_rank: int,
    model: ModelFile | None,
    named: dict[bool, dict[int, Location]],
    is_stage_3: bool,
    warnings: list[Problem],
) -> list[Shard]:
    precision = model.precision if model else None
    if len(named) == 2 and precision is None:
        raise DamagedError("mixed-precision", "holds shards with and without `bf16_`", files.folder, MIXED_HINT)
    is_bf16 = next(iter(named)) if len(named) == 1 else precision == "bf16"
    locations = dict(sorted(named.get(is_bf16, {}).items()))
    if len(named) == 2:
        warnings.append(_surplus(files, f"the shards {'without' if is_bf16 else 'with'} `bf16_`"))
    world_size = _recorded_world_size(model, is_stage_3)
    wanted = {rank: each for rank, each in locations.items() if world_size is None or rank < world_size}
    shards, problems = read_each(wanted, lambda rank, each: Shard.read(each, keep_all=rank == 0))
    if world_size is None:
        world_size = next(iter(shards.values())).world_size if shards else len(locations) or 1
        shards = {rank: shard for rank, shard in shards.items() if rank < world_size}
    limits.enforce(world_size, limits.RANK_COUNT, "the number of ranks", files.folder)
    if missing := [rank for rank in range(world_size) if rank not in locations]:
        problems.insert(0, _missing_shards(files, mp_rank, missing, world_size, is_bf16, is_stage_3))
    problems += _inconsistencies(files.folder, shards, world_size, is_stage_3)
    if problems:
        raise DamagedError.of(problems)
    if surplus := [rank for rank in locations if rank >= world_size]:
        warnings.append(_surplus(files, f"the shards of {ranks_text(surplus)}, beyond world size {world_size},"))
    return [shards[rank] for rank in range(world_size)]


def _recorded_world_size(model: ModelFile | None, is_stage_3: bool) -> int | None:
    """None where only the shards can tell: under MiCS, one group of ranks writes for the whole world."""
    if model is None:
        return None
    group_size = model.setting("zero_optimization", "mics_shard_size")
    if is_stage_3 and (isinstance(model.saved.get("ds_config"), str) or (type(group_size) is int and group_size > 0)):
        return None
    return model.count("dp_world_size") or None


def _missing_shards(
    files: TagFiles, mp_rank: int, missing: list[int], world_size: int, is_bf16: bool, is_stage_3: bool
) -> Problem:
    names = some_of((shard_name(files.mp_rank_in_name(mp_rank, rank), rank, is_bf16) for rank in missing), 2)
    message = (
        f"expected {counted(world_size, 'shard')}, found {world_size - len(missing)}: "
        f"{ranks_text(missing)} {'is' if len(missing) == 1 else 'are'} missing ({names})"
    )
    nearby: list[Location] = []
    with if_readable():  # folders that we may not list
        nearby = folders_with_ranks(files, mp_rank, missing)
    if nearby:
        flags = hints.arguments(*(word for folder in nearby for word in ("--also", folder)))
        hint = f"Other folders hold missing ranks of this tag. If they are from the same run, add: {flags}"
    else:
        hint = f"{MISSING_HINT} If nodes saved to their own disks, add {hints.arguments('--also', 'FOLDER')} for each."
        if not is_stage_3:
            hint += f" If the shards are lost, {hints.arguments('--without-masters')} takes the model file's weights."
    return Problem("missing-rank", message, str(files.folder), hint)


def _inconsistencies(folder: Location, shards: dict[int, Shard], world_size: int, is_stage_3: bool) -> list[Problem]:
    sizes: defaultdict[int, list[int]] = defaultdict(list)
    for rank, shard in shards.items():
        sizes[shard.world_size].append(rank)
    if sizes.keys() - {world_size}:
        found = "; ".join(f"{size} in {ranks_text(ranks)}" for size, ranks in sizes.items())
        message = f"mixes world sizes: expected {world_size} in every shard, found {found}"
        return [Problem("mixed-world-sizes", message, str(folder), MIXED_HINT)]
    if any((shard.stage == 3) != is_stage_3 for shard in shards.values()):
        return [Problem("mixed-stages", "its shards and model files are of different stages", str(folder), MIXED_HINT)]
    facts: Sequence[tuple[ProblemKind, str, Callable[[Shard], Hashable]]] = (
        ("mixed-steps", "are from different steps", lambda shard: shard.step),
        ("mixed-steps", "are from different steps, by their learning rates", _rates_if_uncounted),
        ("mixed-saves", "are from different stages", lambda shard: shard.stage),
        ("mixed-saves", "are from different DeepSpeed versions", lambda shard: str(shard.version)),
        ("mixed-saves", "have different numbers of groups", lambda shard: len(shard.masters)),
        ("mixed-saves", "have masters of different dtypes", lambda s: ", ".join(str(m.dtype) for m in s.masters)),
    )
    for kind, complaint, fact in facts:
        found_in = {rank: fact(shard) for rank, shard in shards.items()}
        if problems := disagreement(found_in, kind, f"shards {complaint}", folder):
            return problems
    return []


def _rates_if_uncounted(shard: Shard) -> str | None:
    """SGD keeps no step count, so a schedule's rates are the only trace of one."""
    return str([plain(group.get("lr")) for group in shard.param_groups]) if shard.step is None else None


def disagreement(found: Mapping[int, Hashable], kind: ProblemKind, complaint: str, folder: Location) -> list[Problem]:
    """A problem that says which ranks have which value, unless all have the same."""
    ranks_by_value: defaultdict[Hashable, list[int]] = defaultdict(list)
    for rank, value in found.items():
        ranks_by_value[value].append(rank)
    if len(ranks_by_value) <= 1:
        return []
    described = (
        f"{'none' if value is None else value} in {ranks_text(ranks)}" for value, ranks in ranks_by_value.items()
    )
    return [Problem(kind, f"its {complaint}: {some_of(described)}", str(folder), MIXED_HINT)]


def _surplus(files: TagFiles, what: str) -> Problem:
    message = f"{what} are left over from another save, and were ignored"
    return Problem("surplus-files", message, str(files.folder), "DeepSpeed does not clear a tag before saving to it.")
