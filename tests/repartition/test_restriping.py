"""Many small tensors are dealt out again as each would be by itself."""

import random

import numpy as np
import pytest

from ckpt_cli.core.data.pieces import FlatStripes, InMemory
from ckpt_cli.core.dtypes import FLOAT32
from ckpt_cli.core.errors import DamagedError
from ckpt_cli.core.layouts.deepspeed.write import flats
from ckpt_cli.core.layouts.deepspeed.write.flats import Sliced
from ckpt_cli.core.layouts.deepspeed.write.restriping import Restriping
from ckpt_cli.core.stream.reader import Reader
from support import corpus
from support.resizing import resize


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


@pytest.fixture
def answers(monkeypatch):
    """Whether each request was taken."""
    given, request = [], Restriping.request
    monkeypatch.setattr(Restriping, "request", lambda *args: given.append(request(*args)) or given[-1])
    return given


@pytest.mark.parametrize(("old", "new"), [(8, 6), (3, 7), (1, 2), (5, 1), (4, 4), (64, 3), (2, 40)])
def test_every_range_of_a_new_rank(old, new, answers):
    rng = random.Random(old)
    arrays = [np.arange(rng.choice([0, 1, 2, 7, 48, 97]), dtype=np.float32) + 100 * index + 1 for index in range(300)]
    sliced = Sliced([*sub_group(arrays[:130], old), *sub_group(arrays[130:], old)], new)
    with Reader() as reader:
        for rank, row in enumerate(dealt(arrays, new, 0)):
            for start, stop in [(0, len(row)), *(sorted(rng.sample(range(len(row)), 2)) for _ in range(6))]:
                (raw,) = reader.read((sliced.of_rank(rank), start, stop))
                assert bytes(raw) == row[start:stop].tobytes()
    assert answers[0] == (new < 40)  # there it would read twenty times what it gives


@pytest.mark.parametrize("world_size", [2, 5])
@pytest.mark.parametrize("case", ["z3-bf16-w3", "z3-bf16-w3-frozen"])
def test_a_real_tag_gets_the_same_bytes(case, world_size, answers, tmp_path, monkeypatch):
    resize(corpus.source(case), tmp_path / "singly", world_size)
    assert not answers
    monkeypatch.setattr(flats, "_LEAST_RESTRIPED_TENSORS", 1)
    resize(corpus.source(case), tmp_path / "together", world_size)
    assert any(answers)
    assert corpus.snapshot(tmp_path / "together") == corpus.snapshot(tmp_path / "singly")


def test_a_flipped_bit_is_found(answers, tmp_path, monkeypatch):
    monkeypatch.setattr(flats, "_LEAST_RESTRIPED_TENSORS", 1)
    run = corpus.copy_of("z3-bf16-w3", tmp_path)
    corpus.flip_master_bit(corpus.only(run, "*rank_1_*optim_states.pt"))
    with pytest.raises(DamagedError, match=r"CRC|checksum"):
        resize(run, tmp_path / "out", 2)
    assert any(answers)
    assert not (tmp_path / "out").exists()
