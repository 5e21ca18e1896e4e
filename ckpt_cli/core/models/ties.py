"""Which names of a table are one tensor. The files' own record, the config and equal values can each show it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from ckpt_cli.core.data.computed import cast
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.dtypes import FLOAT32
from ckpt_cli.core.models.architecture import Architecture
from ckpt_cli.core.models.model import TieGroups, joined
from ckpt_cli.core.names import INDEX, LM_HEAD
from ckpt_cli.core.stream.samples import is_constant, samples
from ckpt_cli.core.table.checkpoint import Checkpoint, Tensor, amended
from ckpt_cli.core.table.likeness import differing


def recorded_ties(table: Checkpoint) -> TieGroups:
    groups: dict[str, list[str]] = {}
    for name, tensor in table.tensors.items():
        if (first := tensor.tied_to) is not None:
            groups.setdefault(first, [first] if first in table.tensors else []).append(name)
    return list(groups.values())


def equal_matrices(table: Checkpoint) -> TieGroups:
    """safetensors records no ties. Layers are left out, as those of a model that was grown by copying are equal."""
    matrices = {name: each for name, each in table.tensors.items() if len(each.shape) > 1 and not INDEX.search(name)}
    groups: defaultdict[tuple[Shape, bytes], list[str]] = defaultdict(list)
    for (name, each), sample in zip(matrices.items(), samples([each.data for each in matrices.values()]), strict=True):
        if not is_constant(sample, each.dtype):
            groups[each.shape, sample].append(name)
    return [names for names in groups.values() if len(names) > 1]


def first_names(model: Checkpoint) -> dict[str, str]:
    """For each tied name of a model that is loaded into: the name whose values it gets. No values are read."""
    tensors = model.tensors
    pairs = [pair for pair in _stored_pairs(model) if tensors[pair[0]].shape == tensors[pair[1]].shape]
    return {name: first for first, *names in joined([*recorded_ties(model), *pairs]) for name in names}


def broken_ties(table: Checkpoint) -> dict[str, str]:
    """Each name that the config ties and that was trained apart, with the name that it is tied to."""
    tensors = table.tensors
    sources = {
        name: source for source, name in _stored_pairs(table) if not (tensors[name].tied_to or tensors[source].tied_to)
    }
    apart = differing({name: (tensors[name], tensors[source]) for name, source in sources.items()})
    return {name: sources[name] for name in apart}


def _stored_pairs(table: Checkpoint) -> list[tuple[str, str]]:
    groups = ([name for name in group if name in table.tensors] for group in table.model.ties)
    return [(stored[0], name) for stored in groups for name in stored[1:]]


def find_twins(table: Checkpoint, names: Collection[str], suspected: TieGroups = ()) -> dict[str, str]:
    """For each of `names` that is tied, by the config or as `suspected`: the stored tensor that has its values.

    A name that the table lacks was left out as a copy. A stored one counts as tied only if its values agree.
    """
    if not names:
        return {}
    tensors, model, asked = table.tensors, table.model, set(names)
    if lacking := [name for name in names if name not in table.entries]:
        model = replace(model, entries={**table.entries, **dict.fromkeys(lacking)})
    if model.config is not None and model.config.unties_head:
        suspected = [[name for name in group if not f".{name}".endswith(f".{LM_HEAD}")] for group in suspected]
    twins = {}
    for group in joined([*suspected, *model.ties]):
        stored = sorted((name for name in group if name in tensors), key=asked.__contains__)
        if not stored:
            continue
        first = tensors[stored[0]].tied_to or stored[0]
        for name in group:
            if name not in asked or name == first:
                continue
            if name not in table.entries or (name in tensors and look_alike(tensors[name], tensors[first])):
                twins[name] = first
    return twins


def with_twins(table: Checkpoint, twins: Mapping[str, str]) -> Checkpoint:
    """The table with these ties recorded. A name that it lacked is added."""
    tensors = table.tensors
    tied = {name: replace(tensors.get(name, tensors[first]), tied_to=first) for name, first in twins.items()}
    return amended(table, {**table.entries, **tied}) if tied else table


def look_alike(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and have_same_ends(one.data, other.data)


def have_same_ends(one: Data, other: Data) -> bool:
    if one is other:
        return True
    return len(set(samples([cast(each, FLOAT32) if each.dtype.is_floating else each for each in (one, other)]))) == 1


def tied_copies(table: Checkpoint, architecture: Architecture) -> set[str]:
    """Names of one tensor that loading makes again from another. `table` has state-dict names."""
    shared = recorded_ties(table)
    ties = architecture.ties([name for names in shared for name in names])
    copies: set[str] = set()
    for names in shared:
        remade = [name for name in sorted(names) if set(ties.get(name, ())) & set(names)]
        copies.update(remade[: len(names) - 1])
    return copies


def remade_on_loading(held: Collection[str], wanted: Collection[str], architecture: Architecture) -> set[str]:
    """The names that a file with `held` may leave out, since loading ties them. All are state-dict names."""
    ties = architecture.ties([*held, *wanted])
    return {*ties, *(name for target, sources in ties.items() if target in held for name in sources)}
