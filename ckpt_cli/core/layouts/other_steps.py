"""Finds a rank's file that belongs to another step, in layouts whose files record no step.

The only sign is in the run: the file is, byte for byte, that of a nearby step, although tensors that it holds a part of
changed on the other ranks. Which of the two steps it belongs to cannot be told, so it is damage in the later one, and
a warning in the earlier.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from ckpt_cli.core.data.pieces import Data, Piece
from ckpt_cli.core.errors import CkptError, DamagedError, Problem, if_readable
from ckpt_cli.core.io.location import COPY_AGAIN, File, Location
from ckpt_cli.core.layouts.slices import Slice
from ckpt_cli.core.numbering import number_after, numbered

T = TypeVar("T")
Span = tuple[int, int]
"""The offset and the size of some bytes in a file."""
Spans = Mapping[File, Span]
"""Where one tensor's slices lie."""

_STEPS_EACH_WAY = 3
_MOST_TENSORS = 16
_PROBE_NBYTES = 1024
_BLOCK_NBYTES = 1 << 20


def other_step_warnings(folder: Location, tensors: Sequence[T], spans_of: Callable[[T], Spans]) -> list[Problem]:
    """`tensors` are those that several files hold a part of. Raises `DamagedError` for a file of an earlier step."""
    # At a URL, each of the many small reads would be a request.
    others = [] if folder.is_remote or len(tensors) < 2 else list(nearby_steps(folder))
    spans = [spans_of(each) for each in tensors[:: 1 + len(tensors) // _MOST_TENSORS]] if others else []
    warnings = []
    for other, is_earlier in others:
        problems = []
        with contextlib.suppress(CkptError):  # the other step may be damaged, or being deleted
            for file in _left_behind(spans, other):
                message = f"is identical to the file in {other}, while other ranks' files changed"
                doubt = (
                    "It was probably copied from that step. "
                    if is_earlier
                    else "One of the two checkpoints has the other's file. "
                )
                problems.append(Problem("mixed-steps", message, str(file), doubt + COPY_AGAIN))
        if problems and is_earlier:
            raise DamagedError.of(problems)
        warnings += problems
    return warnings


def spans_of_slices(slices: Sequence[Slice]) -> Spans:
    found: dict[File, Data] = {each.file: each.tensor.data for each in slices if each.tensor.numel}
    return {
        file: (data.blob.start() + data.offset, data.nbytes) for file, data in found.items() if isinstance(data, Piece)
    }


def nearby_steps(folder: Location) -> Iterator[tuple[Location, bool]]:
    """The same folder in other steps, and whether each is earlier. The step's folder is this one, or the one above."""
    is_step = numbered(folder.name) and not numbered(folder.parent.name)
    for step in [folder] if is_step else [folder.parent, folder]:
        own = numbered(step.name)
        if own is None:
            continue
        with if_readable():  # a folder that we may not list
            found = ((number_after(name, own.label), name) for name in step.parent.listing())
            numbers = sorted((number, name) for number, name in found if number is not None)
            earlier = [each for each in numbers if each[0] < own.whole_part][-_STEPS_EACH_WAY:]
            later = [each for each in numbers if each[0] > own.whole_part][:_STEPS_EACH_WAY]
            for number, name in (*earlier, *later):
                other = step.parent / name
                yield other if step == folder else other / folder.name, number < own.whole_part


def _left_behind(tensors: Sequence[Spans], other: Location) -> Iterator[File]:
    twins = {}
    for file in dict.fromkeys(file for spans in tensors for file in spans):
        listed = (other / file.location.name).describe()
        if listed is not None and not listed.is_folder and listed.nbytes == file.nbytes:
            twins[file] = (other / file.location.name).open()

    def has_changed(file: File, span: Span) -> bool:
        nbytes = min(span[1], _PROBE_NBYTES)
        at = span[0] + span[1] - nbytes
        return file.read(at, nbytes) != twins[file].read(at, nbytes)

    unchanged = {file for file in twins if not any(has_changed(file, each[file]) for each in tensors if file in each)}
    if not unchanged or len(unchanged) == len(twins):
        return
    trained = [
        each
        for each in tensors
        if any(has_changed(file, each[file]) for file in each.keys() & twins.keys() - unchanged)
    ]
    for file, twin in twins.items():
        # One tensor is not enough: the rows of an embedding that no batch used stay as they were.
        if file in unchanged and sum(file in each for each in trained) > 1 and _are_equal(file, twin):
            yield file


def _are_equal(file: File, twin: File) -> bool:
    blocks = ((at, min(_BLOCK_NBYTES, file.nbytes - at)) for at in range(0, file.nbytes, _BLOCK_NBYTES))
    return all(file.read(*block) == twin.read(*block) for block in blocks)
