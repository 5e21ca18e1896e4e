"""Packed codes and their scales keep every bit, and are never called NaN."""

import pytest
import torch
from safetensors.torch import load_file

import ckpt_cli
from support import corpus
from support.cli import ckpt
from support.small_models import saved

QLORA = "situations/qlora-z3"


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_qlora_at_stage_3_converts_also_after_a_resize(dtype, tmp_path):
    run, packed = corpus.CORPUS / QLORA / "ckpt", corpus.expected(QLORA)
    assert packed["0.weight"].isnan().any()
    ckpt("restore", run, "--to", tmp_path / "two", "--world-size", 2).expect(0)
    for source in (run, tmp_path / "two"):
        ckpt("convert-zero", source, tmp_path / "out.safetensors", "--dtype", dtype, "--strict", "--force").expect(0)
        found = load_file(tmp_path / "out.safetensors")
        corpus.assert_same_bits({name: found[name] for name in packed}, packed)
    assert ckpt("inspect", run, "--verify", "--stats", "--json").expect(0).kinds("warnings") == []


@pytest.mark.parametrize(
    ("codes", "dtype", "scales"),
    [
        ("qweight", torch.int32, "scales"),
        ("weight", torch.float8_e4m3fn, "weight_scale_inv"),
        ("weight", torch.int8, "SCB"),
    ],
)
def test_only_the_ordinary_weights_are_cast(codes, dtype, scales, tmp_path):
    kept = {f"q.{codes}": torch.ones(4, 4).to(dtype), f"q.{scales}": torch.rand(4)}
    plain = {"q.bias": torch.rand(4), "norm.scale": torch.rand(4)}
    source = saved(tmp_path / "a.safetensors", kept | plain)
    ckpt("convert-zero", source, tmp_path / "out.safetensors", "--dtype", "bf16").expect(0)
    cast = {name: each.bfloat16() for name, each in plain.items()}
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), kept | cast)


def test_codes_know_their_scales():
    tensors = ckpt_cli.open_checkpoint(corpus.CORPUS / QLORA / "ckpt").tensors
    below = {name.removeprefix("0.weight."): each for name, each in tensors.items() if name.startswith("0.weight.")}
    codes = tensors["0.weight"].quantization
    assert codes.is_codes
    assert "absmax" in below
    assert codes.scales == below
    assert not any(each.quantization.is_codes for each in below.values())
