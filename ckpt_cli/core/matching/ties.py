"""Names that share one tensor in the model, and have values of their own in the checkpoint. Only one value can load."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ckpt_cli.core.data.computed import cast
from ckpt_cli.core.errors import Problem, some_of
from ckpt_cli.core.matching.report import Match
from ckpt_cli.core.stream.engine import Stream
from ckpt_cli.core.table.checkpoint import Tensor


def differing_ties(found: Match, are_same: Callable[[Tensor, Tensor], bool]) -> list[Problem]:
    """`are_same` is asked only about tensors that the checkpoint stores apart."""
    ties, saved = found.ties, found.checkpoint.tensors
    sources = {name: found.sources[name] for name in found.loaded}
    # A model's folder leaves out its tied head, so the checkpoint's head loads only through its twin.
    sources |= {key.name: key.name for key in found.unexpected if key.name in ties}
    firsts: dict[str, str] = {}
    pairs = []
    for name in (name for name in sources if sources[name] in saved):
        first = firsts.setdefault(ties.get(name, name), name)
        one, other = sources[first], sources[name]
        is_apart = (saved[one].tied_to or one) != (saved[other].tied_to or other)
        if is_apart and not are_same(saved[one], saved[other]):
            pairs.append((first, name))
    if not pairs:
        return []
    described = some_of(f"{first} and {name}" for first, name in pairs)
    message = f"has different values for {described}, which are tied in the model, so the first would be lost"
    hint = "Untie them in the model, as `tie_word_embeddings: false` does, or exclude one of the two keys."
    names = tuple(name for pair in pairs for name in pair)
    return [Problem("tie-differs", message, str(found.checkpoint.location), hint, names)]


def read_the_same(stream: Stream, one: Tensor, other: Tensor) -> bool:
    """A master and its 16-bit copy are the same weight."""
    from ckpt_cli.core.data.casts import count_differences  # numpy is slow to import

    narrow, wide = sorted((one.data, other.data), key=lambda data: data.dtype.itemsize)
    if narrow.dtype is not wide.dtype and not (narrow.dtype.is_floating and wide.dtype.is_floating):
        return False
    if narrow.dtype is not wide.dtype and narrow.dtype.itemsize == 1:  # nothing is cast to float8
        narrow, wide = wide, narrow
    counts = []

    def visit(_row: int, _start: int, buffers: Sequence[memoryview]) -> None:
        counts.append(count_differences(buffers[0], buffers[1], narrow.dtype))

    stream.scan("Comparing tied weights", [[narrow, cast(wide, narrow.dtype)]], visit)
    return not any(counts)
