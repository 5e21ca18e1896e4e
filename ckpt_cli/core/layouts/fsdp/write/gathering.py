"""What the ranks' files of one series hold between them, as whole values."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

from ckpt_cli.core.containers.copies import has_crcs
from ckpt_cli.core.containers.nodes import Instance, TorchTensor, descendants
from ckpt_cli.core.containers.zip_reader import read_directory
from ckpt_cli.core.data.blob import Blob
from ckpt_cli.core.data.pieces import Data, Piece
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.errors import DamagedError, UnsupportedError
from ckpt_cli.core.io.location import COPY_AGAIN, File, Location
from ckpt_cli.core.layouts.fsdp.rank_files import Series, read_rank
from ckpt_cli.core.layouts.fsdp.sharded import Held, RankReader, sharded_kind
from ckpt_cli.core.layouts.fsdp.write.dtensors import START_ANEW, require_resizable
from ckpt_cli.core.layouts.reading import read_each
from ckpt_cli.core.layouts.slices import Slice, assembled


@dataclass(frozen=True)
class Whole:
    """A tensor that FSDP cuts by its rows."""

    shape: Shape
    data: Data

    def rows(self, rank: int, world_size: int) -> TorchTensor:
        """As `torch.chunk`: late ranks get fewer, or none."""
        count, width = self.shape[0], prod(self.shape[1:])
        step = -(-count // world_size)
        first, last = min(step * rank, count), min(step * (rank + 1), count)
        return TorchTensor.of(self.data.slice(first * width, last * width), (last - first, *self.shape[1:]))


@dataclass
class Gathered:
    """Of all but the first rank, only the places of the tensors are kept."""

    first: Any
    """All that rank 0 saved."""
    files: list[File]
    values: list[Mapping[Any, Any]]
    """Each rank's values, with a `Held` for each tensor."""
    _copied: set[tuple[File, int]] = field(default_factory=set)

    def held(self, key: Hashable) -> list[Held]:
        found = [each.get(key) for each in self.values]
        held = [each for each in found if isinstance(each, Held)]
        if len(held) < len(found) or len({each.shape for each in held}) > 1:
            message = f"its files are not of one save: they disagree on whether there is a {key}, or on its shape"
            raise DamagedError("mixed-saves", message, self.files[0].location.parent, COPY_AGAIN)
        return held

    def joined(self, name: str, shape: Shape, slices: list[Slice]) -> Whole:
        """Copies of a slice must agree, and the first is read."""
        try:
            data = assembled(name, shape, slices)
        except ValueError as error:
            message = f"{name} cannot be put together: {error}"
            raise DamagedError("mixed-saves", message, self.files[0].location.parent, COPY_AGAIN) from None
        for each in {each.corner: each for each in reversed(slices)}.values():
            if isinstance(each.tensor.typed, Piece):
                self._copied.add((each.file, each.tensor.typed.blob.position))
        return Whole(shape, data)

    def whole(self, key: Hashable) -> Whole:
        held = self.held(key)
        return self.joined(str(key), held[0].shape, [piece for each in held for piece in each.slices])

    def unread(self) -> list[Blob]:
        """The entries of the files that no `Whole` takes, such as a replica's."""
        return [
            entry for file in self.files for entry in entries_of(file) if (file, entry.position) not in self._copied
        ]


def entries_of(file: File) -> list[Blob]:
    return [*read_directory(file).stored_entries()] if has_crcs(file) else []


def gather(
    series: Series, locations: Mapping[int, Location], leaves: Callable[[Any, File], Mapping[Any, Any]]
) -> Gathered:
    """`leaves` gives the values of what one rank saved, each under a key."""

    def read(rank: int, location: Location) -> tuple[Any, File, dict[Any, Any]]:
        file, saved = read_rank(series, rank, location)
        reader, values = RankReader(file), {}
        for key, value in leaves(saved, file).items():
            held = reader.held(str(key), value)
            if held is not None and held.mesh is not None and sharded_kind(value) == "DTensor":
                require_resizable(str(key), value, held.mesh, len(locations), file)
            elif any(isinstance(each, Instance) and sharded_kind(each) for each in descendants(value)):
                message = f"{key} is sharded, but is no DTensor, as when FSDP1 is given no device mesh"
                raise UnsupportedError("placement", message, file, START_ANEW)
            values[key] = held or value
        return saved if rank == 0 else None, file, values

    ranks, problems = read_each(locations, read)
    if problems:
        raise DamagedError.of(problems)
    return Gathered(ranks[0][0], [file for _, file, _ in ranks.values()], [values for _, _, values in ranks.values()])
