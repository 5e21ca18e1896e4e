"""Checks that pass a right export and fail a wrong one."""

import shlex
import shutil

import pytest
import torch
from safetensors.torch import save_file

from support import corpus, manual
from support.cli import ckpt
from support.hub_models import case, change_weights, weights

A = {"w": torch.linspace(0.1, 3, 64), "v": torch.linspace(-7, -0.1, 64), "steps": torch.tensor([257])}


def truncated(values):
    return (values.view(torch.int32) & ~0xFFFF).view(torch.float32).bfloat16()


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({}, 0),
        ({"w": A["w"].bfloat16(), "v": A["v"].bfloat16()}, 0),
        ({"w": A["w"].half()}, 0),
        ({"w": A["w"].half(), "v": A["v"].bfloat16()}, 0),
        ({"w": A["w"].bfloat16().float()}, 0),
        ({"w": truncated(A["w"])}, 1),
        ({"w": A["w"].bfloat16().half()}, 1),
        ({"w": torch.cat([A["w"][:-1], A["w"][-1:] * 1.01]).bfloat16()}, 1),
        ({"w": A["w"].bfloat16(), "v": A["v"] + 1e-6}, 1),
        ({"w": A["w"].bfloat16(), "steps": torch.tensor([256])}, 1),
        ({"w": A["w"].bfloat16(), "steps": torch.tensor([257.0])}, 1),
        ({"w": A["w"].bfloat16(), "more": torch.ones(1)}, 1),
    ],
)
def test_allow_rounding(changes, code, tmp_path):
    save_file(A, tmp_path / "a.safetensors")
    save_file(A | changes, tmp_path / "b.safetensors")
    for sides in ("ab", "ba"):
        ckpt("diff-state", *(tmp_path / f"{side}.safetensors" for side in sides), "--allow-rounding").expect(code)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ({"w": A["w"], "v": A["v"].bfloat16()}, {"w": A["w"].bfloat16(), "v": A["v"]}),
        ({"w": A["w"] * 1e5}, {"w": (A["w"] * 1e5).half()}),
    ],
    ids=["each-side-rounded", "overflow"],
)
def test_what_is_no_rounding(a, b, tmp_path):
    save_file(a, tmp_path / "a.safetensors")
    save_file(b, tmp_path / "b.safetensors")
    ckpt("diff-state", tmp_path / "a.safetensors", tmp_path / "b.safetensors", "--allow-rounding").expect(1)


def test_a_frozen_layer_that_was_only_rounded_did_not_move(tmp_path):
    base = {f"layers.{index}.weight": A["w"] + index for index in range(3)}
    run = {name: each.bfloat16() for name, each in base.items()} | {"layers.2.weight": A["v"]}
    save_file(base, tmp_path / "base.safetensors")
    save_file(run, tmp_path / "run.safetensors")
    found = ckpt("diff-state", tmp_path / "base.safetensors", tmp_path / "run.safetensors", "--json").expect(1).json
    moved, rounded = (each["message"] for each in found["verdicts"][:2])
    assert moved.startswith("Only 1 of 3 tensors moved: layers.2. These did not")
    assert rounded.startswith("B only has these rounded to bf16: layers.")


@pytest.mark.parametrize("name", ["hf-gpt2-tied-z2", "hf-gpt2-tied-z3", "hf-mixtral-z3"])
def test_the_manuals_ci_job(name, tmp_path, monkeypatch):
    import transformers

    monkeypatch.chdir(tmp_path)
    shutil.copytree(corpus.CORPUS / name / "ckpt", "runs/trainer")
    config = transformers.AutoConfig.from_pretrained(corpus.source(name))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("base-model")
    block = manual.blocks("docs/recipes.md", "bash")[-1]
    commands = [shlex.split(line)[1:] for line in block.splitlines()]
    for words in commands:
        ckpt(*words).expect(0)
    assert {each.dtype for each in weights(tmp_path / "release").values()} == {torch.bfloat16}
    last = max(weights(tmp_path / "release"))
    change_weights(tmp_path / "release", lambda tensors: tensors | {last: tensors[last] * 1.01})
    ckpt(*commands[2], "--force").expect(1)


def test_inspect_strict(tmp_path):
    ckpt("inspect", corpus.source("z2-fp32-w2"), "--strict").expect(0)
    warned = corpus.source("z3-bf16-w2-left-out")
    assert ckpt("inspect", warned, "--json").expect(0).json["warnings"]
    ckpt("inspect", warned, "--strict").expect(1)


def test_a_bases_masks_neither_count_against_coverage_nor_are_exported(tmp_path):
    folder = case("GPT2LMHeadModel", tmp_path)
    change_weights(folder / "base", lambda tensors: tensors | {"transformer.h.0.attn.bias": torch.ones(1, 1, 99, 99)})
    assert ckpt("load-mismatch", folder / "saved", folder / "base", "--json").expect(0).json["coverage"] == 1
    ckpt("convert-zero", folder / "run", folder / "out", "--base", folder / "base", "--strict").expect(0)
    corpus.assert_same_bits(weights(folder / "out"), weights(folder / "saved"))
