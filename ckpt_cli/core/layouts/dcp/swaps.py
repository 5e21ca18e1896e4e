"""Finds two ranks' files that swapped names. Nothing in them records a rank, and with even shards they look alike.

The only sign is in the run: from one step to the next, most weights keep their sign. A file is out of place if its
weights are unlike those of its namesake in a nearby step, and like those of another rank's file there.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.errors import CkptError, DamagedError, Problem
from ckpt_cli.core.io.location import COPY_AGAIN, File, Location
from ckpt_cli.core.layouts.other_steps import nearby_steps
from ckpt_cli.core.stream.reader import Reader

# Unrelated weights agree in half of their signs. For this many, nine tenths by chance is rarer than 1e-20.
LEAST_NUMEL = 128
_ALIKE, _UNLIKE = 0.9, 0.7
_PROBE_NUMEL = 512
_MOST_SUSPECTS = 4


@dataclass(frozen=True)
class Probe:
    """One chunk of floating-point weights."""

    data_in: Callable[[File], Data]
    """What lies at its place in a file."""
    has_same_place_in: Callable[[Location], bool]
    """Whether another checkpoint gives the chunk the same file and place. A resumed run may have another mesh."""


def swap_warnings(folder: Location, probes: Callable[[], Mapping[File, Probe]]) -> list[Problem]:
    """One other step cannot show which of the two is wrong. Raises `DamagedError` if two show it to be this one."""
    others = [] if folder.is_remote else [other for other, _ in nearby_steps(folder)]
    found, own = [], probes() if others else {}
    for other in others if own else ():
        with (
            contextlib.suppress(CkptError, LookupError, TypeError, ValueError),
            Reader() as reader,
        ):  # it may be damaged
            twins = {file: (other / file.location.name).open() for file in own}
            suspects = [file for file, probe in own.items() if _likeness(reader, probe, file, twins[file]) < _UNLIKE]
            if not suspects:
                return []
            found += _misplaced(reader, suspects, own, twins, other)
    if len(found) > 1:
        raise DamagedError(
            "wrong-rank", found[0].message, found[0].path, f"Files were renamed or swapped. {COPY_AGAIN}"
        )
    return found


def _misplaced(
    reader: Reader, suspects: Sequence[File], probes: Mapping[File, Probe], twins: Mapping[File, File], other: Location
) -> list[Problem]:
    for file in suspects[:_MOST_SUSPECTS]:
        probe = probes[file]
        for twin in (twins[each] for each in suspects if each.nbytes == file.nbytes):
            if _likeness(reader, probe, file, twin) > _ALIKE and probe.has_same_place_in(other):
                message = f"holds the weights of another rank: they resemble {twin}, and not its namesake there"
                hint = f"In one of the two checkpoints, files were renamed or swapped. {COPY_AGAIN}"
                return [Problem("wrong-rank", message, str(file), hint)]
    return []


def _likeness(reader: Reader, probe: Probe, file: File, twin: File) -> float:
    """The share of signs that agree. A sign is the top bit of an element's last byte."""
    one, other = probe.data_in(file), probe.data_in(twin)
    count, size = min(one.numel, _PROBE_NUMEL), one.dtype.itemsize
    ends = (bytes(each)[size - 1 :: size] for each in reader.read((one, 0, count), (other, 0, count)))
    return sum(a ^ b < 0x80 for a, b in zip(*ends, strict=True)) / count
