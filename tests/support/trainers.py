"""The stored checkpoints of trainers other than DeepSpeed. tests/generators/trainers made them."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file

from support import corpus
from support.cli import ckpt

CASES = corpus.CORPUS / "trainers"
EITHER_MAY_BE_MIXED = ("--accept", "mixed-steps")
"""Two steps that have the same file cast doubt on each other."""


def run_of(case):
    """Never write there; see `copy_of`."""
    return CASES / case / "ckpt"


def copy_of(case, folder):
    return Path(shutil.copytree(run_of(case), folder / "run"))


def truth(case, suffix=""):
    return load_file(CASES / case / f"expected{suffix}.safetensors")


def converted(source, folder, *flags):
    """The tensors, and the report."""
    out = folder / "out.safetensors"
    result = ckpt("convert-zero", source, out, "--json", "--force", "--no-fsync", *flags).expect(0)
    return {name: each.clone() for name, each in load_file(out).items()}, result


def assert_exact(source, wanted, folder, *flags):
    found, result = converted(source, folder, "--strict", *flags)
    corpus.assert_same_bits(found, wanted)
    return result.json


def refusal(source, folder, *flags, out="refused.safetensors"):
    """The first problem of a conversion that must leave nothing."""
    result = ckpt("convert-zero", source, folder / out, "--json", *flags).expect(2)
    assert not (folder / out).exists()
    return result.json["error"]["problems"][0]


def assert_same_logits(case, folder):
    from transformers import AutoModelForCausalLM  # slow to import

    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    wanted = load_file(CASES / case / "logits.safetensors")
    torch.testing.assert_close(model(wanted["tokens"]).logits, wanted["logits"], atol=1e-5, rtol=1e-5)


def swap(one, other):
    content = one.read_bytes()
    one.write_bytes(other.read_bytes())
    other.write_bytes(content)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])
