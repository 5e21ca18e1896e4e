"""Gives names to masters that were saved without any: at stage 0, and by old releases."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ckpt_cli.core import hints
from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.data.computed import cast
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.data.tiles import Shape, is_row_major
from ckpt_cli.core.errors import Problem, UnsupportedError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.layouts.deepspeed.read.matching import copies_of, digest
from ckpt_cli.core.stream.reader import Reader
from ckpt_cli.core.stream.samples import is_constant, samples
from ckpt_cli.core.table import cutting
from ckpt_cli.core.table.checkpoint import Tensor

_PROBE_NUMEL = 16
_Place = tuple[int, int]  # a group, and a position in it


@dataclass
class Masters:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    warnings: list[Problem] = field(default_factory=list)

    def add(self, other: Masters) -> None:
        """Where both have a name, as each stage has a tied layer's, the first stays."""
        for name, tensor in other.tensors.items():
            self.tensors.setdefault(name, tensor)
        self.warnings += other.warnings


def master_in(flat: Tensor, offset: int, shape: Shape, numel: int) -> Tensor:
    """One parameter of a flat group, with its share of each state."""
    return cutting.span(flat, offset, offset + numel, shape)


def name_flat(flat: Tensor, slack: int, candidates: Mapping[str, TorchTensor], path: object, cloned: bool) -> Masters:
    """Cut a flat group, which ends in less than `slack` elements of padding, into its parameters."""
    if views := _views_of(flat.data, slack, candidates):
        return Masters({name: master_in(flat, view.offset, view.shape, view.numel) for name, view in views.items()})
    return name_shaped([_cut_by_values(flat, slack, candidates, path)], candidates, path, cloned)


def _views_of(flat: Data, slack: int, candidates: Mapping[str, TorchTensor]) -> dict[str, TorchTensor] | None:
    """A group's parameters are views of one 16-bit storage, at the offsets that their masters have."""
    families: defaultdict[int, dict[str, TorchTensor]] = defaultdict(dict)
    for name, tensor in sorted(candidates.items(), key=lambda item: item[1].offset):
        families[id(tensor.storage)][name] = tensor
    fitting = []
    for views in families.values():
        end = 0
        for view in views.values():
            end = end + view.numel if view.offset == end and is_row_major(view.shape, view.strides) else -slack
        if 0 <= flat.numel - end < slack and end > 0:
            own = next(iter(views.values())).typed.slice(0, end)
            if len(set(samples([own, cast(flat.slice(0, end), own.dtype)]))) == 1 or len(views) > 1:
                fitting.append((views, own))
    if len(fitting) > 1:
        fitting = [
            (views, own) for views, own in fitting if digest(own) == digest(cast(flat.slice(0, own.numel), own.dtype))
        ]
    return fitting[0][0] if len(fitting) == 1 else None


def _cut_by_values(flat: Tensor, slack: int, candidates: Mapping[str, TorchTensor], path: object) -> list[Tensor]:
    """Walk the flat group, each time taking the next unused candidate that it goes on with."""
    views, parts, offset = list(candidates.values()), [], 0
    unused, last = set(range(len(views))), -1
    with Reader() as reader:

        def lies_here(view: TorchTensor) -> bool:
            count, rounded = min(view.numel, _PROBE_NUMEL), cast(flat.data, view.dtype)
            starts = (0, view.numel - count)
            own = reader.read(
                *((view.data, at, at + count) for at in starts),
                *((rounded, offset + at, offset + at + count) for at in starts),
            )
            return own[:2] == own[2:]

        while offset < flat.numel:
            in_turn = (index % len(views) for index in range(last + 1, last + 1 + len(views)))
            fits = (index for index in in_turn if index in unused and offset + views[index].numel <= flat.numel)
            last = next((index for index in fits if lies_here(views[index])), -1)
            if last < 0:
                if flat.numel - offset < slack:
                    break
                raise _unnamed(f"no saved tensor matches the master weights at element {offset:,}", path)
            unused.remove(last)
            parts.append(master_in(flat, offset, views[last].shape, views[last].numel))
            offset += views[last].numel
    return parts


def name_shaped(
    groups: Sequence[Sequence[Tensor]], candidates: Mapping[str, TorchTensor], path: object, cloned: bool
) -> Masters:
    """Match each master to the entry that it rounds to. Equal entries are told apart by their order."""
    masters = {(g, i): master for g, group in enumerate(groups) for i, master in enumerate(group) if master.numel}
    names, position = list(candidates), {name: index for index, name in enumerate(candidates)}
    by_shape = _positions_by_shape(candidates)
    options, doubtful = {}, set()
    for place, copies in copies_of({place: each.data for place, each in masters.items()}, candidates).items():
        master = masters[place]
        options[place] = [position[name] for name in copies if candidates[name].shape == master.shape]
        if not options[place]:  # changed since the last step, as by a clamp
            options[place] = by_shape[master.shape]
            doubtful.add(place)
    rivals = Counter(tuple(each) for each in options.values())
    for place, each in options.items():
        if len(each) > 1 and place not in doubtful:
            copy = candidates[names[each[0]]]
            if cloned and rivals[tuple(each)] == 1 and not is_constant(samples([copy.data])[0], copy.dtype):
                options[place] = each[:1]  # a tied weight, which cloning wrote twice
            else:
                doubtful.add(place)

    chosen = _choose(options)
    for place in masters.keys() - chosen.keys():
        # Masters that are the same to the bit may take their equal names in any order.
        twins = [other for other in masters if options[other] == options[place]]
        free = [index for index in options[place] if index not in chosen.values()]
        if place not in chosen and len(twins) == len(free) and len({digest(masters[t].data) for t in twins}) == 1:
            chosen.update(zip(twins, free, strict=True))
            masters.update({twin: replace(masters[twin], states={}) for twin in twins})
    if unresolved := [place for place in masters if place not in chosen]:
        rivals_text = folded_text(dict.fromkeys(names[index] for place in unresolved for index in options[place]))
        detail = f"they could belong to any of {rivals_text}" if rivals_text else "no saved tensor has their shape"
        raise _unnamed(f"{len(unresolved):,} master weights cannot be named: {detail}", path)
    named = Masters({names[chosen[place]]: master for place, master in masters.items()})
    if doubtful:
        message = (
            "the masters have no names, and their values do not single out "
            f"{folded_text(names[chosen[place]] for place in sorted(doubtful))}; these were named by their order"
        )
        named.warnings.append(Problem("named-by-order", message, str(path)))
    return named


def name_by_order(groups: Sequence[Sequence[Shape]], candidates: Mapping[str, TorchTensor]) -> dict[_Place, str]:
    """Names for the places whose shape and order leave only one choice."""
    names, by_shape = list(candidates), _positions_by_shape(candidates)
    options = {(g, i): by_shape[shape] for g, group in enumerate(groups) for i, shape in enumerate(group)}
    return {place: names[index] for place, index in _choose(options).items()}


def _positions_by_shape(candidates: Mapping[str, TorchTensor]) -> defaultdict[Shape, list[int]]:
    by_shape = defaultdict(list)
    for index, tensor in enumerate(candidates.values()):
        by_shape[tensor.shape].append(index)
    return by_shape


def _choose(options: Mapping[_Place, list[int]]) -> dict[_Place, int]:
    """Settle places that have one free option, and then those that their group's order leaves no choice."""
    chosen: dict[_Place, int] = {}
    taken: set[int] = set()
    groups: defaultdict[int, list[_Place]] = defaultdict(list)
    for place in sorted(options):
        groups[place[0]].append(place)

    def settle(place: _Place, index: int) -> None:
        chosen[place] = index
        taken.add(index)

    def earliest(places: Sequence[_Place], direction: int) -> list[int] | None:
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


def _unnamed(detail: str, path: object) -> UnsupportedError:
    return UnsupportedError(
        "unnamed-masters",
        f"this optimizer saves its fp32 weights without names, and {detail}",
        path,
        f"{hints.command('inspect', path, '--without-masters', '--verify')} shows whether the file is corrupt. "
        f"{hints.arguments('--without-masters')} takes the model file's own 16-bit weights.",
    )
