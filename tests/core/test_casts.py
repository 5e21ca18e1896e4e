"""Casts against torch's, bit for bit."""

from functools import partial

import numkong
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ckpt_cli.core import dtypes
from ckpt_cli.core.data import kernels
from ckpt_cli.core.data.casts import all_finite, cast_into
from ckpt_cli.core.data.computed import cast
from ckpt_cli.core.data.pieces import InMemory
from support.cli import ckpt
from support.corpus import raw_bytes
from support.reading import materialise

KERNEL_TYPES = [dtypes.BFLOAT16, dtypes.FLOAT16, dtypes.FLOAT8_E4M3, kernels.INT8]
PRESENT = [name for name, is_present in numkong.get_capabilities().items() if is_present]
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
    assert_casts_as_torch(values[values.abs() < 65520], target)  # without NaN, the kernel's bits stand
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


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize(
    ("bits", "kind"),
    [(0x7FFFFFFF, "non-finite"), (0xFFFFFFFF, "non-finite"), (0x7F800001, "non-finite"), (0x7F7FFFFF, "overflow")],
)
def test_one_bad_value_in_a_late_window_stops_a_conversion(dtype, bits, kind, tmp_path):
    """Rounded as a number's bits are, the first three would become zero or Inf."""
    values = np.ones(1_200_000, np.float32)
    values.view(np.uint32)[-5] = bits
    save_file({"a.weight": torch.ones(3), "b.weight": torch.from_numpy(values)}, tmp_path / "in.safetensors")
    out = tmp_path / "out.safetensors"
    result = ckpt("convert-zero", tmp_path / "in.safetensors", out, "--dtype", dtype, "--json").expect(2)
    assert result.kinds("error") == [kind]
    assert ("b.weight (1 NaN, 0 Inf)" if kind == "non-finite" else "b.weight (1)") in result.out
    assert not out.exists()


@pytest.mark.parametrize("source", TARGETS)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("numel", [0, 1, 67])
def test_buffers_need_no_alignment(source, target, numel):
    values = torch.linspace(-3, 3, numel).to(getattr(torch, source))
    wanted = raw_bytes(values.to(getattr(torch, target)))
    raw, out = memoryview(b"." + raw_bytes(values))[1:], memoryview(bytearray(len(wanted) + 2))
    cast_into(raw, dtypes.BY_NAME[source], out[1:-1], dtypes.BY_NAME[target])
    assert out == b"\0" + wanted + b"\0"


def assert_every_kernel_is_right():
    values = edge_values()
    for target in ("bfloat16", "float16"):
        assert_casts_as_torch(values, target)
        assert_casts_as_torch(values.to(getattr(torch, target)), "float32")
    numbers = values[~values.isnan()]
    wanted = numbers.clamp(-448, 448).to(torch.float8_e4m3fn)
    kernels.narrow(numbers.numpy(), codes := np.empty(len(numbers), np.uint8), dtypes.FLOAT8_E4M3)
    assert codes.tobytes() == raw_bytes(wanted)
    assert_casts_as_torch(wanted, "float32")
    small = numbers[numbers.abs() < 127.5]
    kernels.narrow(small.numpy(), codes := np.empty(len(small), np.int8), kernels.INT8)
    assert codes.tobytes() == raw_bytes(small.round().to(torch.int8))


@pytest.fixture
def untried_kernels():
    kernels.is_exact.cache_clear()
    yield
    kernels.is_exact.cache_clear()


@pytest.mark.parametrize("kept", [{"serial"}, {"serial", "haswell"}, {"serial", "haswell", "skylake"}, set(PRESENT)])
@pytest.mark.usefixtures("untried_kernels")
def test_the_kernels_of_older_processors(kept, request):
    for name in set(PRESENT) - kept:
        numkong.disable_capability(name)
        request.addfinalizer(partial(numkong.enable_capability, name))
    assert_every_kernel_is_right()
    assert all(map(kernels.is_exact, KERNEL_TYPES))  # or every cast would take the slow way


@pytest.mark.usefixtures("untried_kernels")
def test_kernels_that_lose_small_values_are_not_used(monkeypatch):
    real = numkong.astype

    def flushing(values, name, out):
        if name != "float32":
            least = {"bf16": 2**-126, "f16": 2**-14, "e4m3": 2**-6, "int8": 1}[name]
            values = np.asarray(values)
            values = np.where(abs(values) < least, np.float32(0), values)
        real(values, name, out=out)

    monkeypatch.setattr(numkong, "astype", flushing)
    assert not any(map(kernels.is_exact, KERNEL_TYPES))
    with np.errstate(all="ignore"):
        assert_every_kernel_is_right()


@pytest.mark.parametrize("name", ["out.safetensors", "out.pt"])
@pytest.mark.parametrize(("value", "dtype", "kind"), [(float("nan"), "fp32", "non-finite"), (1e6, "fp16", "overflow")])
def test_one_bad_value_among_many_small_tensors_is_named(name, value, dtype, kind, tmp_path):
    tensors = {f"layer{index}.weight": torch.ones(3, 5) for index in range(200)}
    tensors["layer199.weight"][2, 4] = value
    save_file(tensors, tmp_path / "in.safetensors")
    result = ckpt("convert-zero", tmp_path / "in.safetensors", tmp_path / name, "--dtype", dtype, "--json").expect(2)
    assert result.kinds("error") == [kind]
    assert "layer199.weight" in result.json["error"]["problems"][0]["message"]
