"""Trains with real DeepSpeed on CPU ranks, converts, and compares with the live engine's masters."""

import json
import shutil

import pytest
from safetensors.torch import load_file

from support import corpus, live_cases
from support.cli import ckpt
from support.ranks import run_ranks


def trained(name, folder):
    run_ranks(live_cases.train, name, world_size=live_cases.CASES[name].world_size, folder=folder)
    return load_file(folder / "expected.safetensors")


def converted(folder):
    out = folder / "out.safetensors"
    result = ckpt("convert-zero", folder / "ckpt", out, "--json", "--accept", "extra-state-dropped").expect(0)
    ckpt("inspect", folder / "ckpt", "--verify").expect(0)
    return load_file(out), set(result.kinds("warnings")) - {"extra-state-dropped"}


@pytest.mark.parametrize("name", live_cases.CASES)
def test_equals_the_live_engine(name, tmp_path):
    truth = trained(name, tmp_path)
    found, warnings = converted(tmp_path)
    corpus.assert_same_bits(found, truth)
    assert not warnings
    tensors = ckpt("inspect", tmp_path / "ckpt", "--json").json["tensors"]
    if "fp32" not in name or not name.startswith("moe"):  # there, cloning leaves no trace of a tie
        tied = json.loads((tmp_path / "case.json").read_text()).get("tied", {})
        assert tied.items() <= {each["name"]: each["tied_to"] for each in tensors}.items()


@pytest.mark.parametrize(
    "name",
    [
        "z1-bf16-w2-buffers",
        "z3-fp32-w3-subgroups",
        "tp-z2-bf16-w2-tied",
        "tp-z3-bf16-w2-frozen",
        "pipe-z1-bf16-w2-one-stage",
    ],
)
def test_universal_equals_the_live_engine(name, tmp_path):
    truth = trained(name, tmp_path)
    run_ranks(live_cases.make_universal, "ckpt/global_step3", world_size=1, folder=tmp_path)
    shutil.rmtree(tmp_path / "ckpt" / "global_step3")
    (tmp_path / "ckpt" / "latest").unlink()
    found, warnings = converted(tmp_path)
    corpus.assert_same_bits(found, truth)
    assert not warnings
