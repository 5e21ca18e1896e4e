"""A copy that was given its full size and then cut off ends in zeros. Safetensors has no checksum to show that."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Mapping

from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.containers.safetensors_file import read_safetensors
from ckpt_cli.core.data.pieces import Piece
from ckpt_cli.core.errors import Problem
from ckpt_cli.core.io.location import COPY_AGAIN, File
from ckpt_cli.core.layouts.files import ADAPTER_FILES
from ckpt_cli.core.stream.threads import REQUESTS_IN_FLIGHT, map_in_threads
from ckpt_cli.core.table.checkpoint import Checkpoint

_LEAST_NBYTES = 512
"""A disk's sector. Fewer zeros than this show nothing."""
_PROBE_NBYTES = 1 << 16
_MOST_SCANNED_NBYTES = 1 << 26
_LEAST_CUT_NUMEL = 2
_LEAST_CUT_NBYTES = 16
_LEAST_BLANK_MATRICES = 4
"""A padded matrix may well be followed by a layer or two that start at zero."""
_DRAWN_AT_RANDOM = re.compile(r"lora_A|lora_embedding_B")


def zeroed_files(checkpoint: Checkpoint) -> list[Problem]:
    """Costs one small read for each healthy file."""
    files = [file for file in checkpoint.files if file.location.name.endswith(".safetensors")]
    threads = REQUESTS_IN_FLIGHT if checkpoint.is_remote else 1
    return [each for each in map_in_threads(_problem_of, files, threads) if each is not None]


def _problem_of(file: File) -> Problem | None:
    if file.nbytes <= _LEAST_NBYTES or any(file.read(file.nbytes - _LEAST_NBYTES, _LEAST_NBYTES)):
        return None
    tensors, end = read_safetensors(file), _end_of_values(file)
    starts = {name: _start_of(tensor) for name, tensor in tensors.items() if tensor.numel}
    begun = [name for name, start in starts.items() if start < end]
    if not begun:
        return _zeroed(file, "holds nothing but zeros") if _cannot_all_be_zero(file, tensors) else None
    name = max(begun, key=lambda name: starts[name])
    blank = [each for each in starts.keys() - begun if len(tensors[each].shape) > 1]
    is_inside = _start_of(tensors[name]) + tensors[name].typed.nbytes - end >= _LEAST_CUT_NBYTES
    is_beyond_padding = is_inside and len(blank) >= _LEAST_BLANK_MATRICES
    if is_beyond_padding or any(map(_DRAWN_AT_RANDOM.search, blank)) or _is_cut_in_a_row(file, tensors[name], end):
        return _zeroed(file, f"ends in {file.nbytes - end:,} zero bytes, which begin in {name}")
    return None


def _zeroed(file: File, message: str) -> Problem:
    return Problem("zeroed", f"{message}, as a copy does that was cut off", str(file), COPY_AGAIN)


def _start_of(tensor: TorchTensor) -> int:
    assert isinstance(tensor.typed, Piece)
    return tensor.typed.blob.start() + tensor.typed.offset


def _end_of_values(file: File) -> int:
    """The offset after the last byte that is not zero. A long run of zeros is crossed by bisection."""

    def block_before(stop: int) -> bytes:
        return file.read(max(0, stop - _PROBE_NBYTES), min(stop, _PROBE_NBYTES))

    def is_blank(stop: int) -> bool:
        block = block_before(stop)
        return block == bytes(len(block))

    stops = range(file.nbytes, 0, -_PROBE_NBYTES)
    scanned = _MOST_SCANNED_NBYTES // _PROBE_NBYTES
    stop = next((each for each in stops[:scanned] if not is_blank(each)), None)
    if stop is None:  # the header is never blank
        stop = stops[bisect_left(stops, True, lo=scanned, key=lambda each: not is_blank(each))]
    return max(0, stop - _PROBE_NBYTES) + len(block_before(stop).rstrip(b"\0"))


def _cannot_all_be_zero(file: File, tensors: Mapping[str, TorchTensor]) -> bool:
    """Vectors may all start at zero, and so may an adapter, unless it is LoRA, which draws one factor at random."""
    if ADAPTER_FILES.fullmatch(file.location.name):
        return any(map(_DRAWN_AT_RANDOM.search, tensors))
    return any(len(each.shape) > 1 and each.dtype.is_floating and each.numel for each in tensors.values())


def _is_cut_in_a_row(file: File, tensor: TorchTensor, end: int) -> bool:
    """Initialisation and padding zero whole tensors, rows or columns. They never stop a dense matrix within a row."""
    if len(tensor.shape) < 2 or not tensor.dtype.is_floating:
        return False
    size, width = tensor.dtype.itemsize, tensor.shape[-1]
    kept = -((_start_of(tensor) - end) // size)
    if kept <= width or -kept % width < _LEAST_CUT_NUMEL:
        return False
    count = min(width, _PROBE_NBYTES)
    row = file.read(_start_of(tensor) + (kept - count) * size, count * size)
    return all(any(row[at : at + size]) for at in range(0, len(row), size))
