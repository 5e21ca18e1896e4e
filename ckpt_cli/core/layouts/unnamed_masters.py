"""Names masters that an optimizer saved without names: by the weight that each rounds to, and then by their order."""

from __future__ import annotations

import hashlib
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.data.computed import cast
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.dtypes import DType
from ckpt_cli.core.stream.engine import Stream, StreamOptions, windows
from ckpt_cli.core.stream.samples import SAMPLE_NUMEL, is_constant, samples
from ckpt_cli.core.table.checkpoint import Tensor, is_extra_state

K = TypeVar("K", bound=Hashable)

Place = tuple[int, int]
"""A parameter group, and a position in it."""

_DIGEST_NUMEL = 1 << 20


@dataclass
class MasterNames:
    names: dict[Place, str] = field(default_factory=dict)
    unresolved: dict[Place, list[str]] = field(default_factory=dict)
    """Masters without a name, each with those that it could have."""
    changed: set[Place] = field(default_factory=set)
    """Masters that round to no weight, as after a clamp. Only their shape and order speak for a name."""
    alike: set[Place] = field(default_factory=set)
    """Masters that round to several weights, among which their order chose."""
    interchangeable: set[Place] = field(default_factory=set)
    """Masters that are the same to the bit. Any order of their names is right for them, but not for their moments."""


def possible_parameters(saved: Mapping[str, Any], buffers: Sequence[str] = ()) -> dict[str, TorchTensor]:
    """The entries that could have a master, each under its first name."""
    taken = {saved[name].identity for name in buffers if isinstance(saved.get(name), TorchTensor)}
    found = {}
    for name, value in saved.items():
        if isinstance(value, TorchTensor) and value.dtype.is_floating and value.dtype.itemsize > 1:
            if value.numel and not is_extra_state(name) and value.identity not in taken:
                found[name] = value
            taken.add(value.identity)
    return found


def digest(data: Data) -> bytes:
    hasher = hashlib.sha256()
    with Stream(StreamOptions(jobs=1, readers=1, check_crc=False)) as stream:
        stream.each(
            lambda reader, window: hasher.update(reader.read((data, *window[0][1:]))[0]),
            windows([data], _DIGEST_NUMEL),
            _DIGEST_NUMEL,
        )
    return hasher.digest()


def copies_of(masters: Mapping[K, Data], candidates: Mapping[str, TorchTensor]) -> dict[K, list[str]]:
    """For each master, the candidates of its size that it rounds to, in their own order.

    Samples decide where they leave one candidate; whole tensors are compared where they leave several.
    """
    sizes = {master.numel for master in masters.values()}
    candidates = {name: tensor for name, tensor in candidates.items() if tensor.numel in sizes}
    by_sample: defaultdict[tuple[int, DType, bytes], list[str]] = defaultdict(list)
    dtypes_by_size: defaultdict[int, set[DType]] = defaultdict(set)
    sampled = samples([tensor.data for tensor in candidates.values()])
    for (name, tensor), sample in zip(candidates.items(), sampled, strict=True):
        by_sample[tensor.numel, tensor.dtype, sample].append(name)
        dtypes_by_size[tensor.numel].add(tensor.dtype)

    rounded = [(key, cast(data, dtype)) for key, data in masters.items() for dtype in dtypes_by_size[data.numel]]
    digests: dict[str, bytes] = {}
    found: dict[K, list[str]] = {key: [] for key in masters}
    for (key, data), sample in zip(rounded, samples([data for _, data in rounded]), strict=True):
        names = by_sample.get((data.numel, data.dtype, sample), [])
        if len(names) > 1 and data.numel > 2 * SAMPLE_NUMEL:
            digests.update({name: digest(candidates[name].data) for name in names if name not in digests})
            own = digest(data)
            names = [name for name in names if digests[name] == own]
        found[key] += names
    order = {name: position for position, name in enumerate(candidates)}
    return {key: sorted(names, key=order.__getitem__) for key, names in found.items()}


def name_by_value(
    groups: Sequence[Sequence[Tensor | TorchTensor]], candidates: Mapping[str, TorchTensor], cloned: bool = False
) -> MasterNames:
    """`candidates` are in the module's order. `cloned` says that the save wrote a tied weight once for each name."""
    masters = {(g, i): master for g, group in enumerate(groups) for i, master in enumerate(group) if master.numel}
    names, position = list(candidates), {name: index for index, name in enumerate(candidates)}
    by_shape = _positions_by_shape(candidates)
    found, options = MasterNames(), {}
    for place, copies in copies_of({place: each.data for place, each in masters.items()}, candidates).items():
        shape = masters[place].shape
        options[place] = [position[name] for name in copies if candidates[name].shape == shape]
        if not options[place]:
            options[place] = by_shape[shape]
            found.changed.add(place)
    rivals = Counter(tuple(each) for each in options.values())
    for place, each in options.items():
        if len(each) > 1 and place not in found.changed:
            copy = candidates[names[each[0]]]
            if cloned and rivals[tuple(each)] == 1 and not is_constant(samples([copy.data])[0], copy.dtype):
                options[place] = each[:1]
            else:
                found.alike.add(place)

    chosen = _choose(options)
    for place in masters.keys() - chosen.keys():
        twins = [other for other in masters if options[other] == options[place]]
        free = [index for index in options[place] if index not in chosen.values()]
        if place not in chosen and len(twins) == len(free) and len({digest(masters[t].data) for t in twins}) == 1:
            chosen.update(zip(twins, free, strict=True))
            found.interchangeable.update(twins)
    for place in masters:
        if place in chosen:
            found.names[place] = names[chosen[place]]
        else:
            found.unresolved[place] = [names[index] for index in options[place]]
    return found


def name_by_order(groups: Sequence[Sequence[Shape]], candidates: Mapping[str, TorchTensor]) -> dict[Place, str]:
    """Names for the places whose shape and order leave only one choice."""
    names, by_shape = list(candidates), _positions_by_shape(candidates)
    options = {(g, i): by_shape[shape] for g, group in enumerate(groups) for i, shape in enumerate(group)}
    return {place: names[index] for place, index in _choose(options).items()}


def _positions_by_shape(candidates: Mapping[str, TorchTensor]) -> defaultdict[Shape, list[int]]:
    by_shape = defaultdict(list)
    for index, tensor in enumerate(candidates.values()):
        by_shape[tensor.shape].append(index)
    return by_shape


def _choose(options: Mapping[Place, list[int]]) -> dict[Place, int]:
    """Settle places that have one free option, and then those that their group's order leaves no choice."""
    chosen: dict[Place, int] = {}
    taken: set[int] = set()
    groups: defaultdict[int, list[Place]] = defaultdict(list)
    for place in sorted(options):
        groups[place[0]].append(place)

    def settle(place: Place, index: int) -> None:
        chosen[place] = index
        taken.add(index)

    def earliest(places: Sequence[Place], direction: int) -> list[int] | None:
        """The assignment that keeps the module's order and takes each option as soon as it can."""
        found, bound = [], -1 if direction > 0 else 2**63
        for place in places[::direction]:
            each = [chosen[place]] if place in chosen else options[place]
            at = bisect_right(each, bound) if direction > 0 else bisect_left(each, bound) - 1
            while 0 <= at < len(each) and place not in chosen and each[at] in taken:
                at += direction
            if not 0 <= at < len(each):
                return None
            bound = each[at]
            found.append(bound)
        return found[::direction]

    while True:
        before = len(chosen)
        for place, each in options.items():
            if place not in chosen:
                free = (index for index in each if index not in taken)
                if (only := next(free, None)) is not None and next(free, None) is None:
                    settle(place, only)
        for places in groups.values():
            first, last = earliest(places, 1), earliest(places, -1)
            for place, low, high in zip(places, first or (), last or (), strict=False):
                if low == high:
                    settle(place, low)
        if len(chosen) in (before, len(options)):
            return chosen
