"""The arithmetic that lays out a new run, against DeepSpeed's own functions and against its own inverse."""

from types import SimpleNamespace

import numpy as np
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from hypothesis import given
from hypothesis import strategies as st

from ckpt_cli.core.data.pieces import InMemory, Stripes
from ckpt_cli.core.dtypes import FLOAT32
from ckpt_cli.core.layouts.deepspeed import partition
from ckpt_cli.core.layouts.deepspeed.write.flats import Sliced
from support.resizing import bytes_of

numels = st.lists(st.integers(0, 40), min_size=1, max_size=12)
world_sizes = st.integers(1, 13)


@given(st.integers(0, 30), world_sizes)
def test_undoing_deepspeeds_round_robin_gives_the_first_order(count, world_size):
    shuffled, _ = DeepSpeedZeroOptimizer._round_robin_reorder(None, list(range(count)), world_size)
    assert partition.undo_round_robin(shuffled, world_size) == list(range(count))


@given(numels, st.sampled_from([1, 4, 8]))
def test_gaps_are_the_least_that_align_each_parameter(numels, alignment):
    gaps = partition.alignment_gaps(numels, alignment)
    assert all(offset % alignment == 0 for offset in partition.flat_offsets(numels, gaps)[:-1])
    assert max(gaps) < alignment
    assert gaps[-1] == 0


@given(st.integers(1, 10**12), world_sizes)
def test_partitions_are_the_shortest_even_ones_that_our_reader_accepts(total, world_size):
    width = partition.partition_numel(total, world_size)
    assert width % 2 == 0
    assert (width - 2) * world_size < total <= width * world_size
    assert sum(partition.held_numels(total, [width] * world_size)) == total


@given(numels, world_sizes)
def test_fragments_cover_each_element_once(numels, world_size):
    offsets = partition.flat_offsets(numels)
    width, found = partition.partition_numel(offsets[-1], world_size), [[] for _ in numels]
    for rank in range(world_size):
        for index, (start, numel) in partition.fragments(offsets, numels, rank * width, (rank + 1) * width).items():
            found[index] += range(rank * width + start, rank * width + start + numel)
    assert found == [list(range(offset, offset + numel)) for offset, numel in zip(offsets, numels, strict=False)]


@given(numels, world_sizes, st.integers(1, 60))
def test_sub_groups_are_cut_where_deepspeed_cuts_them(numels, world_size, size):
    optimizer = SimpleNamespace(sub_group_size=size, _split_by_partition_dtype=lambda group: [group])
    group = [SimpleNamespace(partition_numel=lambda numel=numel: -(-numel // world_size)) for numel in numels]
    cut = DeepSpeedZeroOptimizer_Stage3._create_fp16_sub_groups(optimizer, group)
    assert partition.sub_group_counts(numels, world_size, size) == [len(each) for each in cut]


@given(world_sizes, world_sizes, st.booleans())
def test_a_ranks_place_among_the_experts_leads_back_to_it(replicas, size, data_first):
    for rank in range(replicas * size):
        expert_rank, index = partition.expert_place(replicas * size, size, rank, data_first)
        assert partition.expert_shards(replicas * size, size, expert_rank, data_first)[index] == rank


@given(numels, world_sizes, st.data())
def test_stage_3_slices_join_up_again_and_are_padded_with_zeros(numels, world_size, data):
    offsets = partition.flat_offsets(numels)
    values = np.arange(1, offsets[-1] + 1, dtype=np.float32)
    tensors = [InMemory(values[at : at + n].tobytes(), FLOAT32) for at, n in zip(offsets, numels, strict=False)]
    sliced = Sliced(tensors, world_size)
    ranks = [sliced.of_rank(rank) for rank in range(world_size)]
    for tensor, offset in zip(tensors, sliced.offsets, strict=False):
        joined = Stripes(ranks, offset, partition.stripe_numel(tensor.numel, world_size), tensor.numel)
        assert bytes_of(joined) == tensor.content
    assert np.count_nonzero(np.frombuffer(b"".join(map(bytes_of, ranks)), np.float32)) == len(values)
    start, stop = sorted(data.draw(st.integers(0, ranks[-1].numel)) for _ in range(2))
    assert bytes_of(ranks[-1].slice(start, stop)) == bytes_of(ranks[-1])[4 * start : 4 * stop]
