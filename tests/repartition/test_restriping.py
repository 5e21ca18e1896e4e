"""Many small tensors are dealt out again as each would be by itself."""

import random

import numpy as np
import pytest

from ckpt_cli.core.data.pieces import FlatStripes, InMemory
from ckpt_cli.core.dtypes import FLOAT32
from ckpt_cli.core.layouts.deepspeed.write.flats import Sliced
from ckpt_cli.core.layouts.deepspeed.write.restriping import Restriping
from ckpt_cli.core.stream.reader import Reader


def dealt(arrays, world_size, padding):
    """One row for each rank."""
    padded = (np.pad(each, (0, -len(each) % world_size), constant_values=padding) for each in arrays)
    return np.hstack([each.reshape(world_size, -1) for each in padded])


def sub_group(arrays, world_size):
    ranks, offset = [InMemory(row.tobytes(), FLOAT32) for row in dealt(arrays, world_size, -1)], 0
    for each in arrays:
        width = -(-len(each) // world_size)
        yield FlatStripes(ranks, offset, width, len(each))
        offset += width


@pytest.mark.parametrize(("old", "new"), [(8, 6), (3, 7), (1, 2), (5, 1), (4, 4), (64, 3), (2, 40)])
def test_every_range_of_a_new_rank(old, new, monkeypatch):
    rng, answers, request = random.Random(old), [], Restriping.request
    monkeypatch.setattr(Restriping, "request", lambda *args: answers.append(request(*args)) or answers[-1])
    arrays = [np.arange(rng.choice([0, 1, 2, 7, 48, 97]), dtype=np.float32) + 100 * index + 1 for index in range(300)]
    sliced = Sliced([*sub_group(arrays[:130], old), *sub_group(arrays[130:], old)], new)
    with Reader() as reader:
        for rank, row in enumerate(dealt(arrays, new, 0)):
            for start, stop in [(0, len(row)), *(sorted(rng.sample(range(len(row)), 2)) for _ in range(6))]:
                (raw,) = reader.read((sliced.of_rank(rank), start, stop))
                assert bytes(raw) == row[start:stop].tobytes()
    assert answers[0] == (new < 40)  # there it would read twenty times what it gives
