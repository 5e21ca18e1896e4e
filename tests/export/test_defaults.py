"""`export` gives the model as it was trained, where `convert-zero` gives its fp32 masters."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpt_cli
from support import corpus
from support.cli import ckpt
from support.hub_models import change_weights


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        ("z2-bf16-w3", torch.bfloat16),
        ("z3-bf16-w3", torch.bfloat16),
        ("cuda-fp16-z2", torch.float16),
        ("z3-fp32-w2", torch.float32),
    ],
)
def test_the_dtype_is_the_one_that_it_was_trained_in(case, dtype, tmp_path):
    ckpt("export", corpus.source(case), tmp_path / "out.safetensors", "--strict").expect(0)
    found, masters = load_file(tmp_path / "out.safetensors"), corpus.expected(case)
    weights = [name for name in masters if name.endswith("weight")]
    corpus.assert_same_bits(
        {name: found[name] for name in weights}, {name: masters[name].to(dtype) for name in weights}
    )


def test_what_the_model_held_in_fp32_is_not_rounded(tmp_path):
    state = {"weight": torch.rand(9, 9).bfloat16(), "norm.weight": torch.rand(9)}
    save_file(state, tmp_path / "in.safetensors")
    ckpt_cli.export(tmp_path / "in.safetensors", tmp_path / "out.safetensors")
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), state)


def test_a_merge_is_not_rounded_to_the_bases_dtype_if_the_run_had_fp32(tmp_path):
    runs = corpus.CORPUS / "lora" / "gpt2"
    shutil.copytree(runs / "base", base := tmp_path / "base")
    change_weights(base, lambda tensors: {name: each.bfloat16() for name, each in tensors.items()})
    run = ckpt_cli.open_checkpoint(runs / "z3/whole")
    for precision, dtype in (("fp32", "float32"), ("bf16", "bfloat16")):
        source = replace(run, run=replace(run.run, precision=precision))
        assert ckpt_cli.export(source, tmp_path / precision, base=base, accept="update-rounded").dtype == dtype


def test_a_flag_for_adapters_is_an_error_without_one(tmp_path):
    result = ckpt("export", corpus.source("z2-bf16-w3"), tmp_path / "out.pt", "--adapter", "x", "--json").expect(2)
    assert result.kinds("error") == ["usage"]
