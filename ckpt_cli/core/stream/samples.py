"""A cheap look at a tensor's values."""

from __future__ import annotations

from collections.abc import Sequence

from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.dtypes import DType
from ckpt_cli.core.stream.reader import Reader

SAMPLE_NUMEL = 32
_SAMPLES_AT_ONCE = 1024


def samples(data: Sequence[Data]) -> list[bytes]:
    """A few elements from both ends of each. CRCs are not checked, so use them as evidence, not as output."""
    found = []
    with Reader() as reader:
        for first in range(0, len(data), _SAMPLES_AT_ONCE):
            ranges = []
            for each in data[first : first + _SAMPLES_AT_ONCE]:
                count = min(each.numel, SAMPLE_NUMEL)
                ranges += [(each, 0, count), (each, each.numel - count, each.numel)]
            buffers = reader.read(*ranges)
            found += [bytes(head) + bytes(tail) for head, tail in zip(buffers[::2], buffers[1::2], strict=True)]
    return found


def is_constant(sample: bytes, dtype: DType) -> bool:
    """Untrained norms and biases are all ones or all zeros, so their being equal proves nothing."""
    return sample == sample[: dtype.itemsize] * (len(sample) // dtype.itemsize)
