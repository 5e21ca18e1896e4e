"""Reads all of a checkpoint: every CRC, every master against its saved copy, and every weight for NaN."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ckpt_cli.core.checkpoint import Checkpoint, Role
from ckpt_cli.core.containers.zip_reader import ZipDirectory, is_one_archive, read_directory
from ckpt_cli.core.data.computed import cast
from ckpt_cli.core.data.pieces import Piece
from ckpt_cli.core.dtypes import UINT8
from ckpt_cli.core.errors import DamagedError, Problem, some_of
from ckpt_cli.core.io.location import File
from ckpt_cli.core.layouts.dcp import chunk_ranges
from ckpt_cli.core.stream.engine import Stream, StreamOptions

_ENTRIES_AT_ONCE = 50_000


@dataclass(frozen=True)
class Verification:
    checked_nbytes: int
    """Bytes that a CRC covers."""
    unchecked: Sequence[str]
    """Files whose data has no checksum."""
    compared: int
    """Masters that were compared with the model's copy."""
    non_finite: Sequence[str]
    """Weights that hold NaN or Inf. A buffer counts only for NaN, because masks hold -inf."""
    problems: Sequence[Problem]


def verify(
    checkpoint: Checkpoint, options: StreamOptions | None = None, extra_files: Sequence[File] = ()
) -> Verification:
    """`extra_files` have their CRCs checked too, such as those that a framework keeps beside the tag."""
    import numpy as np

    from ckpt_cli.core.data.casts import all_finite, as_numbers, count_differences

    tensors = [(name, tensor) for name, tensor in checkpoint.tensors.items() if not tensor.tied_to]
    rows = [[t.data, cast(t.data, t.copy.dtype), t.copy] if t.copy else [t.data] for _, t in tensors]
    differing: Counter[int] = Counter()
    non_finite: set[int] = set()
    lock = threading.Lock()

    def visit(row: int, _: int, buffers: Sequence[memoryview]) -> None:
        tensor = tensors[row][1]
        is_suspect = tensor.role is not Role.EXTRA_STATE and not all_finite(buffers[0], tensor.dtype)
        if is_suspect and (tensor.role is not Role.BUFFER or np.isnan(as_numbers(buffers[0], tensor.dtype)).any()):
            non_finite.add(row)
        if tensor.copy and (count := count_differences(buffers[1], buffers[2], tensor.copy.dtype)):
            with lock:
                differing[row] += count

    problems: list[Problem] = []
    checked = 0
    unchecked: list[str] = []
    try:
        with Stream(options, checkpoint.is_remote) as stream:
            stream.scan("Reading weights", rows, visit)
            checked, unchecked = _check_the_rest(stream, checkpoint, [*checkpoint.files, *extra_files])
    except DamagedError as error:
        problems += error.problems
    if differing:
        names = [tensors[row][0] for row in sorted(differing)]
        described = (
            f"{tensors[row][0]} ({differing[row]:,} of {tensors[row][1].numel:,})" for row in sorted(differing)
        )
        message = f"the master weights do not round to the model file's copy in: {some_of(described)}"
        hint = "The files may be of different steps, or training code changed the weights after the last step."
        problems.append(Problem("masters-differ-from-copy", message, str(checkpoint.location), hint, tuple(names)))
    compared = sum(tensor.copy is not None for _, tensor in tensors)
    return Verification(checked, unchecked, compared, [tensors[row][0] for row in sorted(non_finite)], problems)


def _check_the_rest(stream: Stream, checkpoint: Checkpoint, files: Sequence[File]) -> tuple[int, list[str]]:
    checked, covered = 0, set()
    pending: list[list[Piece]] = []
    for directory in _archives(checkpoint, files):
        if not directory.has_crcs or stream.crc_checker is None:
            continue
        covered.add(directory.file.location)
        for entry in directory.stored_entries():
            checked += entry.nbytes
            if not stream.crc_checker.is_tracking(entry):
                pending.append([Piece(entry, 0, UINT8, entry.nbytes)])
        if len(pending) >= _ENTRIES_AT_ONCE:
            stream.scan("Checking CRCs", pending, lambda *_: None)
            pending = []
    stream.scan("Checking CRCs", pending, lambda *_: None)
    return checked, [str(file) for file in files if file.location not in covered]


def _archives(checkpoint: Checkpoint, files: Sequence[File]) -> Iterator[ZipDirectory]:
    if checkpoint.layout == "dcp":
        yield from (read_directory(*place) for place in chunk_ranges(checkpoint.location))
    yield from map(read_directory, filter(is_one_archive, files))
