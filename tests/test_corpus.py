"""Every real checkpoint in the corpus, against the truth that was taken from its live engine."""

import pytest
import torch
from safetensors.torch import load_file

import ckpt_cli
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.runs.opening import open_checkpoint
from ckpt_cli.core.stream.engine import read_checked
from support import corpus
from support.cli import ckpt


def flags_for(facts):
    return ["--allow-missing"] if facts.get("not_stored") or facts.get("not_saved_keys") else []


def under_expected_names(found, facts):
    renamed = {stored: name for name, stored in facts.get("stored_as", {}).items()}
    return {renamed.get(name, name): value for name, value in found.items()}


@pytest.mark.parametrize("case", corpus.cases())
def test_converts_bit_for_bit(case, tmp_path):
    facts = corpus.facts(case)
    runs = [([], "expected.safetensors")]
    runs += [(["--tag", tag], about["expected"]) for tag, about in facts.get("tags", {}).items()]
    for tag, truth in runs:
        out = tmp_path / "out.safetensors"
        flags = [*flags_for(facts), *(["--accept", "extra-state-dropped"] if facts.get("non_tensor_keys") else [])]
        ckpt("convert-zero", corpus.source(case), out, "--force", "--strict", "--no-fsync", *tag, *flags).expect(0)
        corpus.assert_same_bits(under_expected_names(load_file(out), facts), corpus.expected(case, truth))


@pytest.mark.parametrize("case", corpus.cases())
def test_torch_output_loads_without_running_code(case, tmp_path):
    facts, out = corpus.facts(case), tmp_path / "out.pt"
    ckpt("convert-zero", corpus.source(case), out, "--no-fsync", *flags_for(facts)).expect(0)
    loaded = under_expected_names(torch.load(out, weights_only=True, mmap=True), facts)
    assert {name for name, value in loaded.items() if not torch.is_tensor(value)} == set(
        facts.get("non_tensor_keys", ())
    )
    corpus.assert_same_bits(
        {name: value for name, value in loaded.items() if torch.is_tensor(value)}, corpus.expected(case)
    )
    for alias, first in facts.get("tied", {}).items():
        if alias in loaded:
            assert loaded[alias].data_ptr() == loaded[first].data_ptr()


@pytest.mark.parametrize("case", corpus.cases())
def test_inspect_finds_it_healthy(case):
    facts = corpus.facts(case)
    report = ckpt("inspect", corpus.source(case), "--verify", "--stats", "--json").expect(0).json
    assert report["problems"] == []
    if facts["stage"] is not None:
        assert (report["zero_stage"], report["global_steps"]) == (facts["stage"], facts["global_steps"])
        savers = (report["ds_config"].get("zero_optimization") or {}).get("mics_shard_size", facts["world_size"])
        assert report["world_size"] * report["tensor_parallel"] * report["pipeline_parallel"] == savers
    listed = under_expected_names({each["name"]: each["shape"] for each in report["tensors"]}, facts)
    assert listed == {name: list(tensor.shape) for name, tensor in corpus.expected(case).items()}
    shown = ckpt("inspect", corpus.source(case), "--tensors", "--optimizer").expect(0).out
    assert max(len(line) for line in shown.splitlines()[1:]) <= 80


@pytest.mark.parametrize(
    "case", [case for case in corpus.cases() if (corpus.CORPUS / case / "expected_optim.safetensors").exists()]
)
def test_moments_are_found_by_parameter_name(case):
    tensors = open_checkpoint(corpus.source(case), ReadOptions(thorough=True)).tensors
    tensors = under_expected_names(tensors, corpus.facts(case))
    truth = {
        name: tensor for name, tensor in corpus.expected(case, "expected_optim.safetensors").items() if tensor.numel()
    }
    found = {}
    for name, tensor in tensors.items():
        for key, data in tensor.states.items() if tensor.numel and not tensor.tied_to else ():
            raw = bytearray(read_checked(data))
            found[f"{name}.{key}"] = (
                torch.frombuffer(raw, dtype=getattr(torch, data.dtype.name)).float().view(tensor.shape)
            )
    corpus.assert_same_bits(found, truth)


def test_keys_keep_the_state_dicts_order():
    saved = torch.load(corpus.only(corpus.source("z2-bf16-w4-groups"), "mp_rank*"), weights_only=True)
    assert list(ckpt_cli.open_checkpoint(corpus.source("z2-bf16-w4-groups")).entries) == list(saved["module"])
