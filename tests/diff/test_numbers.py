"""Every statistic, against torch."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ckpt_cli
from support.small_models import saved

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.float8_e4m3fn]


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numbers")

    def compare(a, b, **options):
        found = ckpt_cli.diff(saved(folder / "a.pt", {"w": a}), saved(folder / "b.pt", {"w": b}), **options)
        return found.compared[0].difference

    return compare


def assert_as_torch(found, a, b, scale=1.0):
    a, b = (side.to(torch.complex128 if side.is_complex() else torch.float64).flatten() / scale for side in (a, b))
    assert found.changed_share == (a != b).sum().item() / a.numel()
    assert found.max_abs / scale == pytest.approx((a - b).abs().max().item(), rel=1e-6, abs=0)
    assert found.rel_l2 == pytest.approx(((a - b).norm() / a.norm()).item(), rel=2e-5, abs=0)
    assert found.cosine == pytest.approx((torch.vdot(a, b).real / a.norm() / b.norm()).item(), abs=2e-6)


@pytest.mark.parametrize("dtype_a", FLOATS)
@pytest.mark.parametrize("dtype_b", FLOATS[:3])
@pytest.mark.parametrize("noise", [1e-2, 10.0])
def test_floats_of_any_two_dtypes(compare, dtype_a, dtype_b, noise):
    torch.manual_seed(0)
    a = torch.randn(50, 61)
    a, b = a.to(dtype_a), (a + noise * torch.randn_like(a)).to(dtype_b)
    assert_as_torch(compare(a, b), a, b)


def test_a_tensor_of_many_blocks_of_which_some_are_equal(compare):
    torch.manual_seed(0)
    a = torch.randn(1_300_003)
    b = a.clone()
    b[600_000:900_000] *= -0.5
    b[-1] += 40
    assert_as_torch(compare(a, b), a, b)


@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.float32, 5e37), (torch.float32, 1e-30), (torch.float64, 1e300), (torch.float64, 1e-300)]
)
def test_squares_neither_overflow_nor_vanish(compare, dtype, scale):
    torch.manual_seed(0)
    a, b = ((torch.randn(1000, dtype=torch.float64) * scale).to(dtype) for _ in range(2))
    assert_as_torch(compare(a, b), a, b, scale)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.complex64])
def test_other_kinds(compare, dtype):
    a, b = torch.tensor([0, 1, 100, 0, 7]).to(dtype), torch.tensor([3, 1, -100, 0, 0]).to(dtype)
    assert_as_torch(compare(a, b), a, b)


def test_integers_too_large_for_a_float(compare):
    found = compare(torch.tensor([2**62, 5]), torch.tensor([2**62 + 1, 5]))
    assert (found.changed, found.max_abs) == (1, 1)
    assert compare(torch.tensor([2**62 + 1]), torch.tensor([2.0**62], dtype=torch.float64)).changed == 1


def test_the_least_change_shows(compare):
    found = compare(torch.tensor([0.0, 1.0]), torch.tensor([1e-45, 1.0]))
    assert found.changed == 1
    assert 0 < found.rel_l2 < 1e-44


def test_zeros_have_no_sign_and_no_direction(compare):
    assert compare(torch.zeros(3), -torch.zeros(3)).changed == 0
    found = compare(torch.zeros(3), torch.ones(3))
    assert (found.rel_l2, found.cosine, found.max_abs) == (math.inf, None, 1)


def test_non_finite_values_are_counted(compare):
    nan, inf = math.nan, math.inf
    found = compare(torch.tensor([nan, nan, inf, inf, 1, 2]), torch.tensor([nan, 1, inf, -inf, 1, inf]), atol=1e30)
    assert (found.non_finite_a, found.non_finite_b, found.changed, found.max_abs) == (4, 4, 3, inf)


_values = st.floats(width=32) | st.sampled_from([0.0, 1.0, 1.25, 1.5, 2.0])


@settings(max_examples=150)
@given(
    st.lists(st.tuples(_values, _values), min_size=1, max_size=6),
    st.sampled_from([0, 0.25, 1e3]),
    st.sampled_from([0, 0.25, 0.5]),
)
def test_tolerance_is_torchs(compare, pairs, atol, rtol):
    a, b = torch.tensor(pairs).T
    close = torch.isclose(a, b, rtol=rtol, atol=atol, equal_nan=True)
    assert compare(a, b, atol=atol, rtol=rtol).changed == (~close).sum()
