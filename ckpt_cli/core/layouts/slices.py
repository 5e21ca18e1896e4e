"""What the layouts that save a slice on each rank share: copies that must agree, and boxes put together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.data.computed import Replicas
from ckpt_cli.core.data.pieces import Data, Piece
from ckpt_cli.core.data.tiles import Shape, Tile, is_row_major, tiled
from ckpt_cli.core.errors import DamagedError
from ckpt_cli.core.io.location import File
from ckpt_cli.core.stream.samples import samples


@dataclass(frozen=True, slots=True)
class Slice:
    """A box of a tensor, as one file holds it."""

    file: File
    corner: Shape
    tensor: TorchTensor

    @classmethod
    def whole(cls, file: File, tensor: TorchTensor) -> Slice:
        return cls(file, (0,) * len(tensor.shape), tensor)


def assembled(name: str, shape: Shape, slices: Sequence[Slice]) -> Data:
    """Slices of one box are copies. Raises ValueError unless the boxes cover `shape` exactly."""
    boxes: dict[tuple[Shape, Shape], list[Slice]] = {}
    for each in slices:
        boxes.setdefault((each.corner, each.tensor.shape), []).append(each)
    if not boxes:
        raise ValueError("no file has a slice of it")
    return tiled(shape, [Tile.whole(*box, agreed(name, copies)) for box, copies in boxes.items()])


def agreed(name: str, copies: Sequence[Slice]) -> Data:
    """The value of which these are copies. Saved CRCs settle that without a read; else reading it compares them."""
    first = copies[0]
    distinct = list({_checksum(each.tensor) or id(each): each for each in copies}.values()) if copies[1:] else copies
    if len(distinct) == 1:
        return first.tensor.data

    def disagreement() -> DamagedError:
        other = next(each for each in reversed(distinct) if each is not distinct[0])
        message = f"{name} should be the same on several ranks, but is not the same here as in {distinct[0].file}"
        hint = "The files are of different steps or runs, or training let the ranks' copies drift apart."
        return DamagedError("replicas-differ", message, other.file, hint, tensors=[name])

    data = [each.tensor.data for each in distinct]
    is_settled = all(_checksum(each.tensor) for each in distinct)
    if is_settled or len({(each.tensor.dtype, each.tensor.shape) for each in distinct}) > 1:
        raise disagreement()
    if first.tensor.numel and len(set(samples(data))) > 1:
        raise disagreement()
    return Replicas(data, disagreement)


def _checksum(tensor: TorchTensor) -> tuple[object, ...] | None:
    """None unless a CRC covers its values, in order, and nothing else."""
    stored = tensor.typed
    if not isinstance(stored, Piece) or stored.blob.crc is None or not is_row_major(tensor.shape, tensor.strides):
        return None
    is_exact = stored.blob.nbytes == tensor.numel * tensor.dtype.itemsize
    return (stored.blob.crc, tensor.dtype, tensor.shape) if is_exact else None
