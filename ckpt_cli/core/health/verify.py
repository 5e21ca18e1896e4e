"""Reads all of a checkpoint: every CRC, every master against its saved copy, and every weight for NaN."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ckpt_cli.core.data.computed import cast
from ckpt_cli.core.data.pieces import Piece
from ckpt_cli.core.dtypes import UINT8
from ckpt_cli.core.errors import DamagedError, Problem, some_of
from ckpt_cli.core.health.finite import NonFiniteCounter, damaged_among, holds_nan, nan_in_optimizer
from ckpt_cli.core.health.integrity import check_integrity
from ckpt_cli.core.layouts import registry
from ckpt_cli.core.records import json_fields
from ckpt_cli.core.stream.engine import Stream, StreamOptions
from ckpt_cli.core.table.checkpoint import Checkpoint

_ENTRIES_AT_ONCE = 50_000


@json_fields("checked_bytes", "not_checkable", "masters_compared")
@dataclass(frozen=True)
class Verification:
    checked_bytes: int
    """Bytes that a checksum covers."""
    not_checkable: Sequence[str]
    """Files whose data has no checksum."""
    masters_compared: int
    """Masters that were compared with the model's copy."""
    non_finite: Sequence[str]
    """Weights whose NaN or Inf is damage."""
    problems: Sequence[Problem]


def verify(checkpoint: Checkpoint, options: StreamOptions | None = None, for_resume: bool = False) -> Verification:
    """`for_resume` also looks at the optimizer's values, as their CRCs are checked."""
    from ckpt_cli.core.data.casts import count_differences

    tensors = [(name, tensor) for name, tensor in checkpoint.tensors.items() if not tensor.tied_to]
    rows = [[t.data, cast(t.data, t.copy.dtype), t.copy] if t.copy else [t.data] for _, t in tensors]
    differing: Counter[int] = Counter()
    counter = NonFiniteCounter()
    lock = threading.Lock()

    def visit(row: int, _: int, buffers: Sequence[memoryview]) -> None:
        name, tensor = tensors[row]
        counter.add(name, tensor, buffers[0])
        if tensor.copy and (count := count_differences(buffers[1], buffers[2], tensor.copy.dtype)):
            with lock:
                differing[row] += count

    problems: list[Problem] = []
    checked = 0
    unchecked: list[str] = []
    try:
        with Stream(options, checkpoint.is_remote) as stream:
            if stream.crc_checker is not None:
                stream.crc_checker.remembers_whole_reads = True
            stream.scan("Reading weights", rows, visit)
            state = registry.layout_of(checkpoint).optimizer_state(checkpoint) if for_resume else ()
            has_nan = holds_nan(state, stream)
            checked, unchecked = check_the_rest(stream, checkpoint)
        if has_nan:  # only now is it known that no corruption is the cause
            problems.append(nan_in_optimizer(checkpoint.location))
    except DamagedError as error:
        problems += error.problems
    integrity = check_integrity(checkpoint)
    problems += integrity.problems
    hashed = {str(file): file for file in integrity.checked}
    checked += sum(hashed[path].open().nbytes for path in unchecked if path in hashed)
    unchecked = [path for path in unchecked if path not in hashed]
    if differing:
        names = [tensors[row][0] for row in sorted(differing)]
        described = (
            f"{tensors[row][0]} ({differing[row]:,} of {tensors[row][1].numel:,})" for row in sorted(differing)
        )
        message = f"the master weights do not round to the model file's copy in: {some_of(described)}"
        hint = "The files may be of different steps, or training code changed the weights after the last step."
        problems.append(Problem("masters-differ-from-copy", message, str(checkpoint.location), hint, tuple(names)))
    compared = sum(tensor.copy is not None for _, tensor in tensors)
    return Verification(checked, unchecked, compared, damaged_among(counter.found, checkpoint.entries), problems)


def check_the_rest(stream: Stream, checkpoint: Checkpoint) -> tuple[int, list[str]]:
    """Reads the zip entries that `stream` has not. Gives the bytes that checksums cover, and the files without any."""
    # A safetensors file has one checksum, if ckpt wrote it.
    summed = {file for file in stream.files - stream.unchecked if file.location.name.endswith(".safetensors")}
    checked, covered = sum(file.nbytes for file in summed), {file.location for file in summed}
    pending: list[list[Piece]] = []
    for directory in registry.layout_of(checkpoint).archives(checkpoint) if checkpoint.files else ():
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
    return checked, [str(file) for file in checkpoint.files if file.location not in covered]
