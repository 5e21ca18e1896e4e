"""Properties of the pure arithmetic: partitions, tiles, partial CRCs and folded names."""

import itertools
import re
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckpt_cli.core.data.pieces import InMemory, Stripes, chain
from ckpt_cli.core.data.tiles import Tile, tiled
from ckpt_cli.core.folding import fold
from ckpt_cli.core.layouts.deepspeed import partition
from ckpt_cli.core.stream.checksums import PartialCrc
from ckpt_cli.core.stream.reader import Reader

world_sizes = st.integers(1, 12)


def read(data, start=0, stop=None):
    with Reader() as reader:
        return bytes(reader.read((data, start, data.numel if stop is None else stop))[0])


def saved_lengths(total, ranks, release):
    """The lengths of the saved masters, by the padding rule of each range of releases."""
    width = -(-total // ranks) if release == "to 0.5.1" else 2 * -(-total // (2 * ranks))
    if release in ("to 0.5.1", "to 0.6.7"):
        return [width] * (ranks - 1) + [len(range(width)[: width - (-total % ranks)])]
    if release == "to 0.16.3":
        return [width] * (ranks - 1) + [len(range(width)[: width - (width * ranks - total)])]
    if release == "bf16":
        return [width] * ranks
    return [width - min(max((rank + 1) * width - total, 0), width) for rank in range(ranks)]


@given(
    st.binary(min_size=1, max_size=200),
    world_sizes,
    st.sampled_from(["to 0.5.1", "to 0.6.7", "to 0.16.3", "now", "bf16"]),
)
def test_stage_2_partitions_join_to_the_group(group, ranks, release):
    lengths = saved_lengths(len(group), ranks, release)
    width = lengths[0] if ranks > 1 else len(group) + 1
    padded = group.ljust(width * ranks + 2, b"\xee")
    saved = [InMemory(padded[rank * width :][:length]) for rank, length in enumerate(lengths)]
    held = partition.held_numels(len(group), lengths)
    assert read(chain([part.slice(0, numel) for part, numel in zip(saved, held, strict=True)])) == group


@given(st.integers(100, 999), st.integers(2, 12), st.data())
def test_a_short_partition_is_noticed(total, ranks, data):
    lengths = saved_lengths(total, ranks, "now")
    lengths[data.draw(st.sampled_from([rank for rank in range(ranks) if lengths[rank]]))] -= 1
    with pytest.raises(ValueError, match="expected"):
        partition.held_numels(total, lengths)


@given(st.lists(st.binary(max_size=40), min_size=1, max_size=6), world_sizes, st.data())
def test_stage_3_slices_join_to_each_parameter(parameters, ranks, data):
    widths = [partition.stripe_numel(len(each), ranks) for each in parameters]
    cut = [(each.ljust(width * ranks, b"\xee"), width) for each, width in zip(parameters, widths, strict=True)]
    flats = [InMemory(b"".join(each[rank * width :][:width] for each, width in cut)) for rank in range(ranks)]
    for parameter, offset, width in zip(parameters, partition.flat_offsets(widths), widths, strict=False):
        start = data.draw(st.integers(0, len(parameter)))
        stop = data.draw(st.integers(start, len(parameter)))
        assert read(Stripes(flats, offset, width, len(parameter)), start, stop) == parameter[start:stop]


@given(st.integers(0, 30), world_sizes)
def test_round_robin_is_deepspeeds(count, ranks):
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    items = list(range(count))
    assert partition.round_robin(items, ranks) == DeepSpeedZeroOptimizer._round_robin_reorder(None, items, ranks)[0]


@given(st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=4), min_size=1, max_size=4))
def test_group_borders_follow_from_lengths(groups):
    numels = [numel for group in groups for numel in group]
    assert partition.cut_by_lengths(numels, [sum(group) for group in groups]) == [len(group) for group in groups]


@given(st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=3), min_size=1, max_size=3), st.data())
def test_tiles_join_to_the_whole_and_must_cover_it(cuts, data):
    shape = tuple(sum(sizes) for sizes in cuts)
    whole = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    tiles = []
    for box in itertools.product(*(zip(partition.flat_offsets(sizes), sizes, strict=False) for sizes in cuts)):
        part = whole[tuple(slice(first, first + size) for first, size in box)]
        tiles.append(Tile.whole(tuple(first for first, _ in box), part.shape, InMemory(part.tobytes())))
    start = data.draw(st.integers(0, whole.size))
    stop = data.draw(st.integers(start, whole.size))
    assert read(tiled(shape, tiles), start, stop) == whole.tobytes()[start:stop]
    for faulty in ([*tiles, tiles[0]], tiles[1:], [tiles[-1], *tiles[1:]])[: 3 if len(tiles) > 1 else 1]:
        with pytest.raises(ValueError, match="overlap or leave a gap"):
            tiled(shape, faulty)


@given(st.lists(st.tuples(st.integers(0, 39), st.integers(1, 12))))
def test_any_reads_and_their_gaps_give_the_crc(reads):
    content, partial = bytes(range(7, 47)), PartialCrc()
    for start, count in reads:
        partial.add(start, min(start + count, 40), zlib.crc32(content[start : start + count]))
    for start, stop in reversed(partial.gaps(40)):
        partial.add(start, stop, zlib.crc32(content[start:stop]))
    assert partial.whole(40) == zlib.crc32(content)


@given(st.sets(st.tuples(st.integers(0, 4), st.integers(0, 3), st.sampled_from(["weight", "bias"])), min_size=1))
def test_a_folded_label_stands_for_exactly_its_names(points):
    def unfolded(label):
        def choices(part):
            spans = [[int(end) for end in span.split("..")] for span in part[1:-1].split(",")] if "{" in part else []
            return [str(number) for span in spans for number in range(span[0], span[-1] + 1)] or [part]

        return {"".join(parts) for parts in itertools.product(*map(choices, re.split(r"(\{.*?\})", label)))}

    names = [f"layers.{layer}.experts.{expert}.{leaf}" for layer, expert, leaf in points]
    folds = fold(names)
    assert sorted(name for each in folds for name in each.names) == sorted(names)
    assert all(unfolded(each.label) == set(each.names) for each in folds)
