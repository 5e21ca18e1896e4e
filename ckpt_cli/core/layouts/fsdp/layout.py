"""A folder of FSDP rank files, as the registry sees it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from typing import Any, ClassVar

from ckpt_cli.core import limits
from ckpt_cli.core.errors import CkptError, DamagedError, Problem, UnsupportedError, some_of
from ckpt_cli.core.io.location import COPY_AGAIN, File, Location
from ckpt_cli.core.layouts.fsdp.rank_files import (
    Series,
    missing_ranks,
    mixed_steps,
    parsed,
    read_rank,
    series_in,
    step_in,
    wrong_rank,
)
from ckpt_cli.core.layouts.fsdp.sharded import GATHER_IT, Held, Mesh, RankReader
from ckpt_cli.core.layouts.layout import Layout, Resized, Source
from ckpt_cli.core.layouts.nested import find_weights
from ckpt_cli.core.layouts.options import ReadOptions, ResizeOptions
from ckpt_cli.core.layouts.other_steps import other_step_warnings, spans_of_slices
from ckpt_cli.core.layouts.reading import read_each
from ckpt_cli.core.layouts.slices import Slice, assembled
from ckpt_cli.core.layouts.state_dict import entry_of
from ckpt_cli.core.table.checkpoint import Checkpoint, Entry, Role, Tensor, is_extra_state
from ckpt_cli.core.table.run import Engine, RunState

_Files = Mapping[Series, Mapping[int, Location]]


@dataclass(frozen=True)
class _Rank:
    file: File
    values: Mapping[str, Held | Entry]
    meshes: Sequence[Mesh]


@dataclass
class _SideState:
    """What the files beside the model's hold."""

    files: list[File] = field(default_factory=list)
    client_state: dict[Any, Any] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    has_lost_progress: bool = False


class Fsdp(Layout):
    titles: ClassVar = {"fsdp": "FSDP rank files"}
    instead_of_resizing = "Convert it to a model, and start the new run from that."

    def owns(self, name: str) -> bool:
        return parsed(name) is not None

    def recognises(self, folder: Location, files: Sequence[str], folders: Sequence[str]) -> bool:
        """An optimizer's rank files alone may lie beside a whole model."""
        return any(place[0].is_model for place in filter(None, map(parsed, files)))

    def counters(self, source: Source) -> Any:
        return {}  # only the folder's name has the trainer's step

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        folder = source.location
        found = series_in(folder, folder.listing())
        model, key = _chosen(found, options, folder)
        ranks, problems = read_each(found[model], partial(_read_model, model, key))
        meshes = list(dict.fromkeys(mesh for rank in ranks.values() for mesh in rank.meshes))
        highest = max(rank for each in found.values() for rank in each)
        world_size = model.world_size or max([highest + 1, *(mesh.least_world_size for mesh in meshes)])
        limits.enforce(world_size, limits.RANK_COUNT, "its number of ranks", folder)
        if highest >= world_size or any(mesh.least_world_size > world_size for mesh in meshes):
            message = f"its files are named for {world_size:,} ranks, but are of a run that had more"
            raise DamagedError("mixed-world-sizes", message, folder, COPY_AGAIN)
        missing = missing_ranks(model, found[model], world_size, folder)
        # Where a mesh leaves out some ranks, as of other pipeline stages, those may have held other tensors.
        has_replicas = bool(meshes) and all(prod(mesh.sizes) == world_size for mesh in meshes)
        if problems or (missing and not has_replicas):
            raise DamagedError.of([*problems, *missing])
        entries, split = _entries(ranks, missing, has_replicas, folder)
        state = _state(found, model, world_size, options, folder)
        stand_ins = [replace(each, message=f"{each.message}; replicas stood in for the weights") for each in missing]
        widest = max(meshes, key=lambda mesh: len(mesh.sizes), default=None)
        run = RunState(
            Engine.TORCH,
            world_size=world_size,
            mesh=dict(zip(widest.names, widest.sizes, strict=False)) if widest else {},
            has_optimizer=any(series.is_optimizer for series in found),
            has_lost_weight_files=bool(missing),
            has_lost_only_optimizer=bool(state.problems) and not state.has_lost_progress and not missing,
        )
        return Checkpoint(
            folder,
            "fsdp",
            entries,
            [*(rank.file for rank in ranks.values()), *state.files],
            client_state=state.client_state,
            run=run,
            key=options.key,
            warnings=other_step_warnings(folder, split, spans_of_slices),
            problems=[*stand_ins, *state.problems],
        )

    def resize(self, source: Source, checkpoint: Checkpoint, read: ReadOptions, options: ResizeOptions) -> Resized:
        if any(series.world_size is None for series in series_in(source.location, source.location.listing())):
            return super().resize(source, checkpoint, read, options)
        from ckpt_cli.core.layouts.fsdp.write.folder import resized_folder  # few commands need it

        return resized_folder(source.location, options)


def _chosen(found: _Files, options: ReadOptions, folder: Location) -> tuple[Series, str | None]:
    """The model that is meant, and the key of its weights in each file."""
    models = {series.stem: series for series in found if series.is_model}
    if options.key in models:
        return models[options.key or ""], None
    if len(models) > 1 and not options.for_resume:
        hint = f"Choose one, as with --key {max(models)}"
        raise CkptError("ambiguous-key", f"holds several models: {some_of(sorted(models))}", folder, hint)
    return models[min(models)], options.key


def _read_model(series: Series, key: str | None, rank: int, location: Location) -> _Rank:
    file, saved = read_rank(series, rank, location)
    weights, reader = find_weights(saved, key, file).weights, RankReader(file)
    limits.enforce(len(weights), limits.TENSOR_COUNT, "its number of tensors", file)
    if any(str(name).endswith(("_flat_param", "flat_param_0")) for name in weights):
        message = "holds FSDP1's flat parameters (LOCAL_STATE_DICT), which record neither names nor shapes"
        hint = "Load it in its trainer, on as many ranks, and save it as SHARDED_STATE_DICT or FULL_STATE_DICT."
        raise UnsupportedError("flat-parameters", message, file, hint)
    values = {
        str(name): reader.held(str(name), value) or entry_of(str(name), value, Role.UNKNOWN)
        for name, value in weights.items()
    }
    meshes = list(dict.fromkeys(each.mesh for each in values.values() if isinstance(each, Held) and each.mesh))
    if (other := next((mesh.rank for mesh in meshes if mesh.rank not in (None, rank)), None)) is not None:
        raise wrong_rank(file, f"holds the slices of rank {other}")
    return _Rank(file, values, meshes)


def _entries(
    ranks: Mapping[int, _Rank], missing: Sequence[Problem], is_one_mesh: bool, folder: Location
) -> tuple[dict[str, Entry], list[list[Slice]]]:
    """The whole tensors; and the slices of each that several files hold."""
    entries: dict[str, Entry] = {}
    first_names: dict[tuple[object, ...], str] = {}
    split = []
    for name in dict.fromkeys(name for rank in ranks.values() for name in rank.values):
        values = [rank.values[name] for rank in ranks.values() if name in rank.values]
        held = [each for each in values if isinstance(each, Held)]
        if not held:
            assert not isinstance(values[0], Held)
            entries[name] = values[0]
            continue
        is_on_all = len(values) == len(ranks) or not is_one_mesh
        if len(held) < len(values) or len({each.shape for each in held}) > 1 or not is_on_all:
            message = f"its files are not of one model: they disagree on whether there is a {name}, or on its shape"
            raise DamagedError("mixed-saves", message, folder, COPY_AGAIN, tensors=[name])
        slices = [piece for each in held for piece in each.slices]
        try:
            data = assembled(name, held[0].shape, slices)
        except ValueError as error:
            damage = Problem("mixed-saves", f"{name} cannot be put together: {error}", str(folder), COPY_AGAIN)
            raise DamagedError.of(missing or [damage]) from None
        except DamagedError as error:
            is_on_sub_mesh = all(each.mesh and prod(each.mesh.sizes) < len(held) for each in held)
            if error.kind != "replicas-differ" or not is_on_sub_mesh:
                raise
            message = f"{name} has other values in each group of ranks, as under expert parallelism, which is not read"
            raise UnsupportedError("placement", message, folder, GATHER_IT) from None
        role = Role.EXTRA_STATE if is_extra_state(name) else Role.UNKNOWN
        first = first_names.setdefault(tuple(each.tensor.identity for each in slices), name) if data.numel else name
        entries[name] = Tensor(held[0].shape, data, role, None if first == name else first)
        split += [slices] if len(slices) > 1 and first == name and held[0].mesh else []
    return entries, split


def _state(found: _Files, model: Series, world_size: int, options: ReadOptions, folder: Location) -> _SideState:
    """The extra state is small and dates each rank's save, so it is always read."""
    state = _SideState()
    for series, locations in found.items():
        is_extra = not series.is_model and not series.is_optimizer
        if series == model or not (options.thorough or is_extra):
            continue

        def read(rank: int, location: Location, series: Series = series) -> tuple[File, int | None, Any]:
            file, saved = read_rank(series, rank, location)
            settings = {} if series.is_model or not isinstance(saved, dict) else saved
            kept = {key: each for key, each in settings.items() if key == "lr_scheduler"}
            return file, step_in(series, settings), kept

        ranks, problems = read_each(locations, read)
        mixed = mixed_steps(series, {rank: step for rank, (_, step, _) in ranks.items()}, folder)
        if mixed and is_extra:
            raise DamagedError.of(mixed)
        problems += [*missing_ranks(series, locations, world_size, folder), *mixed]
        state.files += [file for file, _, _ in ranks.values()]
        state.client_state |= next(iter(ranks.values()))[2] if ranks and is_extra else {}
        state.problems += problems if options.thorough else []
        state.has_lost_progress |= bool(problems) and not series.is_optimizer
    return state
