"""What each tensor-parallel rank holds of each tensor, and what that shows."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from enum import Enum, auto

from ckpt_cli.core.errors import DamagedError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.stream.samples import is_constant, samples
from ckpt_cli.core.table.checkpoint import Entry, Role, Tensor

Table = Mapping[str, Entry]


class SliceLikeness(Enum):
    DIFFERENT = auto()
    SAME = auto()
    CONSTANT = auto()  # the same, as the slices of an untrained bias also are


class Slices:
    """`whole` names the entries that every table already has in full."""

    def __init__(self, tables: Sequence[Table], folder: Location, whole: Container[str] = ()) -> None:
        if odd := [name for table in tables[1:] for name in table.keys() ^ tables[0].keys()]:
            hint = "Its ranks were saved from different models. Use another tag, or put back the files of one save."
            raise DamagedError("mixed-saves", f"only some tensor-parallel ranks have {folded_text(odd)}", folder, hint)
        self.tables, self.folder = tables, folder
        self.tensors: dict[str, list[Tensor]] = {}
        """Those that need a rule, each by rank."""
        for name in tables[0]:
            held = [entry for table in tables if isinstance(entry := table[name], Tensor)]
            is_joined = len(held) == len(tables) and not held[0].tied_to and held[0].role is not Role.EXTRA_STATE
            if is_joined and name not in whole:
                self.tensors[name] = held

    def total(self, name: str, dim: int) -> int:
        return sum(each.shape[dim] for each in self.tensors[name])

    def likeness(self, names: Iterable[str]) -> dict[str, SliceLikeness]:
        """By samples: a difference is certain, and sameness is proved only when `replicate` reads them."""
        chosen = {name: self.tensors[name] for name in names}
        sampled = iter(samples([each.data for held in chosen.values() for each in held]))
        found = {}
        for name, held in chosen.items():
            (_, sample), *others = {(each.shape, next(sampled)) for each in held}
            alike = SliceLikeness.CONSTANT if is_constant(sample, held[0].dtype) else SliceLikeness.SAME
            found[name] = SliceLikeness.DIFFERENT if others else alike
        return found
