"""The masters of stage 0 and of old releases, which have no names, and no borders in a flat group."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ckpt_cli.core import hints
from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.data.computed import cast
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.data.tiles import Shape, is_row_major
from ckpt_cli.core.errors import Problem, UnsupportedError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.layouts.unnamed_masters import digest, name_by_value
from ckpt_cli.core.stream.reader import Reader
from ckpt_cli.core.stream.samples import samples
from ckpt_cli.core.table import cutting
from ckpt_cli.core.table.checkpoint import Tensor

_PROBE_NUMEL = 16


@dataclass
class NamedMasters:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    warnings: list[Problem] = field(default_factory=list)

    def add(self, other: NamedMasters) -> None:
        """Where both have a name, as each stage has a tied layer's, the first stays."""
        for name, tensor in other.tensors.items():
            self.tensors.setdefault(name, tensor)
        self.warnings += other.warnings


def master_in(flat: Tensor, offset: int, shape: Shape, numel: int) -> Tensor:
    """One parameter of a flat group, with its share of each state."""
    return cutting.span(flat, offset, offset + numel, shape)


def name_flat(
    flat: Tensor, slack: int, candidates: Mapping[str, TorchTensor], path: object, cloned: bool
) -> NamedMasters:
    """Cut a flat group, which ends in less than `slack` elements of padding, into its parameters."""
    if views := _views_of(flat.data, slack, candidates):
        return NamedMasters(
            {name: master_in(flat, view.offset, view.shape, view.numel) for name, view in views.items()}
        )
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
) -> NamedMasters:
    """The masters under the names of the entries that they round to. One that stays without a name is a refusal."""
    found = name_by_value(groups, candidates, cloned)
    if found.unresolved:
        rivals = folded_text(dict.fromkeys(name for names in found.unresolved.values() for name in names))
        detail = f"they could belong to any of {rivals}" if rivals else "no saved tensor has their shape"
        raise _unnamed(f"{len(found.unresolved):,} master weights cannot be named: {detail}", path)
    named = NamedMasters()
    for (group, index), name in found.names.items():
        master = groups[group][index]
        named.tensors[name] = replace(master, states={}) if (group, index) in found.interchangeable else master
    if doubtful := sorted(found.changed | found.alike):
        message = (
            "the masters have no names, and their values do not single out "
            f"{folded_text(found.names[place] for place in doubtful)}; these were named by their order"
        )
        named.warnings.append(Problem("named-by-order", message, str(path)))
    return named


def _unnamed(detail: str, path: object) -> UnsupportedError:
    return UnsupportedError(
        "unnamed-masters",
        f"this optimizer saves its fp32 weights without names, and {detail}",
        path,
        f"{hints.command('inspect', path, '--without-masters', '--verify')} shows whether the file is corrupt. "
        f"{hints.arguments('--without-masters')} takes the model file's own 16-bit weights.",
    )
