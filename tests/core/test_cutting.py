"""Cutting, joining and permuting, against torch. The copy and the moments must end up as the weights do."""

import random
from dataclasses import fields, replace

import pytest
import torch

from ckpt_cli.core.data.pieces import InMemory
from ckpt_cli.core.dtypes import BFLOAT16, FLOAT32
from ckpt_cli.core.stream.arrays import read_array
from ckpt_cli.core.table import cutting
from ckpt_cli.core.table.checkpoint import Role, Tensor
from support.corpus import raw_bytes

SEEDS = range(40)


def lazy(values):
    """The copy and each moment are functions of the weights, so the right result for each is known."""
    states = {"exp_avg": InMemory(raw_bytes(-values), FLOAT32), "exp_avg_sq": InMemory(raw_bytes(values**2), FLOAT32)}
    copy = InMemory(raw_bytes(values.bfloat16()), BFLOAT16)
    return Tensor(tuple(values.shape), InMemory(raw_bytes(values), FLOAT32), Role.TRAINABLE, copy=copy, states=states)


def assert_holds(tensor, wanted):
    assert tensor.shape == wanted.shape
    assert tensor.copy.dtype is BFLOAT16
    parts = [tensor.data, tensor.copy, tensor.states["exp_avg"], tensor.states["exp_avg_sq"]]
    for data, values in zip(parts, [wanted, wanted.bfloat16().float(), -wanted, wanted**2], strict=True):
        assert torch.equal(torch.tensor(read_array(data, tensor.shape, ..., False, False)), values)


def assert_all_hold(tensors, wanted):
    for tensor, values in zip(tensors, wanted, strict=True):
        assert_holds(tensor, values)


def drawn(seed):
    """A generator, a shape of one to four dimensions, and one of those."""
    torch.manual_seed(seed)
    rng = random.Random(seed)
    shape = [rng.randint(1, 5) for _ in range(rng.randint(1, 4))]
    return rng, shape, rng.randrange(len(shape))


@pytest.mark.parametrize("seed", SEEDS)
def test_splitting_and_joining_in_groups(seed):
    rng, shape, dim = drawn(seed)
    groups = rng.randint(1, 3)
    parts = [torch.randn(*shape[:dim], groups * rng.randint(1, 4), *shape[dim + 1 :]) for _ in range(rng.randint(1, 3))]
    fused = torch.cat([part.chunk(groups, dim)[group] for group in range(groups) for part in parts], dim)
    joined = cutting.join([lazy(part) for part in parts], dim, groups)
    assert_holds(joined, fused)
    for whole in (lazy(fused), joined):
        assert_all_hold(cutting.split(whole, dim, [part.shape[dim] for part in parts], groups), parts)


@pytest.mark.parametrize("seed", SEEDS)
def test_stacking_and_unstacking(seed):
    rng, shape, _ = drawn(seed)
    parts, dim = [torch.randn(shape) for _ in range(rng.randint(1, 4))], rng.randint(0, len(shape))
    assert_holds(cutting.stack([lazy(part) for part in parts], dim), torch.stack(parts, dim))
    assert_all_hold(cutting.unstack(lazy(torch.stack(parts, dim)), dim), parts)


@pytest.mark.parametrize("seed", SEEDS)
def test_one_step_after_another(seed):
    rng, shape, dim = drawn(seed)
    values, other = torch.randn(shape), rng.randrange(len(shape))
    tensor, values = cutting.transpose(lazy(values), dim, other), values.transpose(dim, other)
    assert_holds(tensor, values)
    first = rng.randrange(values.shape[dim])
    size = rng.randint(1, values.shape[dim] - first)
    tensor, values = cutting.narrow(tensor, dim, first, size), values.narrow(dim, first, size)
    assert_holds(tensor, values)
    tensor, values = cutting.reshape(tensor, (values.numel(),)), values.flatten()
    if len(values) > 1:
        assert_all_hold(cutting.chunk(tensor, 0, 2), values.chunk(2))


@pytest.mark.parametrize("seed", SEEDS)
def test_one_tensor_over_the_corner_of_another(seed):
    rng, shape, _ = drawn(seed)
    top, under = torch.randn(shape), torch.randn([rng.randint(1, 5) for _ in shape])
    corner, wanted = tuple(map(slice, map(min, top.shape, under.shape))), under.clone()
    wanted[corner] = top[corner]
    assert_holds(cutting.overlay(lazy(top), lazy(under)), wanted)


def test_more_runs_than_are_read_one_by_one():
    values = torch.randn(3000, 3, 2, generator=torch.Generator().manual_seed(0))
    parts = cutting.split(lazy(values), 1, [1, 2])
    assert_all_hold(parts, values.split([1, 2], 1))
    assert_holds(cutting.join(parts, 1), values)


def test_an_empty_part_adds_nothing():
    values = torch.arange(6.0).reshape(2, 3)
    for dim in (0, 1):
        empty, whole = cutting.split(lazy(values), dim, [0, values.shape[dim]])
        assert empty.numel == 0
        assert_holds(cutting.join([empty, whole, empty], dim), values)


@pytest.mark.parametrize("rest", [(), (5,)])
def test_the_rope_permutation_makes_neighbours_of_a_heads_halves(rest):
    heads, size = 3, 8
    halves = torch.randn(heads * size, *rest, generator=torch.Generator().manual_seed(0))
    order = [head * size + row + half for head in range(heads) for row in range(size // 2) for half in (0, size // 2)]
    assert_holds(cutting.interleave(lazy(halves), 0, heads), halves[order])
    assert_holds(cutting.interleave(lazy(halves[order]), 0, heads, inverse=True), halves)


def test_what_one_part_lacks_is_left_out():
    full = lazy(torch.ones(2))
    bare = replace(full, copy=None, states={"exp_avg": full.states["exp_avg"]})
    for parts in ([full, bare], [bare, full]):
        joined = cutting.join(parts, 0)
        assert (joined.copy, list(joined.states)) == (None, ["exp_avg"])


def test_other_fields_stay_and_a_tie_ends():
    marks = {field.name: object() for field in fields(Tensor) if field.name not in ("shape", "data", "copy", "states")}
    part = cutting.narrow(replace(lazy(torch.ones(2)), **marks), 0, 0, 1)
    assert {name: getattr(part, name) for name in marks} == marks | {"tied_to": None}


def test_dtypes_are_mixed_only_on_request():
    wide = lazy(torch.tensor([0.1, 0.2]))
    parts = [Tensor((2,), wide.data), Tensor((2,), wide.copy)]
    with pytest.raises(ValueError, match="different dtypes"):
        cutting.join(parts, 0)
    joined = read_array(cutting.join(parts, 0, widen=True).data, (4,), ..., False, False)
    assert joined.tolist() == [*torch.tensor([0.1, 0.2]).tolist(), *torch.tensor([0.1, 0.2]).bfloat16().tolist()]


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda each: cutting.split(each, 0, [1, 2]), "4 is not 1 \\+ 2"),
        (lambda each: cutting.split(each, 0, [1, 3], groups=2), "1 does not divide into 2"),
        (lambda each: cutting.chunk(each, 0, 3), "4 does not divide into 3"),
        (lambda each: cutting.narrow(each, 1, 2, 2), "outside"),
        (lambda each: cutting.join([each, cutting.transpose(each, 0, 1)], 0), "differ in a dimension other than 0"),
        (lambda each: cutting.stack([each, cutting.narrow(each, 0, 0, 2)], 0), "differ in shape"),
        (lambda each: cutting.unstack(each, 2), "has 2 dimensions"),
        (lambda each: cutting.reshape(each, (5, 2)), "do not have the shape"),
        (lambda each: cutting.interleave(each, 1), "3 does not divide into 2"),
    ],
)
def test_shapes_that_do_not_allow_a_step(step, words):
    with pytest.raises(ValueError, match=words):
        step(lazy(torch.ones(4, 3)))
