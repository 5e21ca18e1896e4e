"""Casts against torch's, bit for bit."""

import numpy as np
import pytest
import torch

from ckpt_cli.core import dtypes
from ckpt_cli.core.data.casts import all_finite
from ckpt_cli.core.data.computed import cast
from ckpt_cli.core.data.pieces import InMemory
from support.corpus import raw_bytes
from support.reading import materialise

TARGETS = ["float32", "bfloat16", "float16"]


def assert_casts_as_torch(values, target):
    source = dtypes.BY_NAME[str(values.dtype).removeprefix("torch.")]
    ours = materialise(cast(InMemory(raw_bytes(values), source), dtypes.BY_NAME[target]), values.shape)
    theirs = values.to(getattr(torch, target))
    assert torch.equal(ours.isnan(), theirs.isnan())
    assert raw_bytes(ours[~theirs.isnan()]) == raw_bytes(theirs[~theirs.isnan()])


def edge_values():
    """Every sign, exponent and high mantissa, with low bits on and around each target's rounding points."""
    lows = [0, 1, 0xFFF, 0x1000, 0x1001, 0x2000, 0x3000, 0x4000, 0x7FFF, 0x8000, 0x8001, 0xC000, 0xEFFF, 0xF000, 0xFFFF]
    bits = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | np.array(lows, np.uint32)).ravel()
    return torch.from_numpy(bits.view(np.float32))


@pytest.mark.parametrize("target", ["bfloat16", "float16"])
def test_rounding_from_float32(target):
    values = edge_values()
    assert_casts_as_torch(values, target)
    assert_casts_as_torch(values[values.abs() < 65520], target)  # without overflow, every block takes the fast path
    assert_casts_as_torch(torch.randn(1_000_003) * torch.logspace(-9, 3, 1_000_003), target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "source", [name for name, each in dtypes.BY_NAME.items() if each.is_floating and each.itemsize < 4]
)
def test_every_value_of_a_small_type(source, target):
    size = dtypes.BY_NAME[source].itemsize
    values = torch.from_numpy(np.arange(256**size).astype(f"u{size}").view(np.uint8)).view(getattr(torch, source))
    assert_casts_as_torch(values, target)


@pytest.mark.parametrize("target", TARGETS)
def test_float64_rounds_twice_as_torch_does(target):
    values = edge_values().double()
    assert_casts_as_torch(torch.cat([values * (1 + 2**-40), values * (1 - 2**-40)]), target)


@pytest.mark.parametrize("name", ["float64", *TARGETS])
@pytest.mark.parametrize("bad", [float("nan"), -float("nan"), float("inf"), -float("inf")])
def test_non_finite_values_are_seen(name, bad):
    limits = torch.finfo(getattr(torch, name))
    values = torch.tensor([limits.max, limits.min, -0.0, bad], dtype=getattr(torch, name))
    assert all_finite(raw_bytes(values[:3]), dtypes.BY_NAME[name])
    assert not all_finite(raw_bytes(values), dtypes.BY_NAME[name])
