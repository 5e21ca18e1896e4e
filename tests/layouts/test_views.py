"""Entries that share memory without being tied. test_random_models.py trains such models."""

import pytest
import torch
from safetensors.torch import load_file

from support import corpus, resizing
from support.cli import ckpt


def converted(case, folder, change):
    run = corpus.copy_of(case, folder)
    for path in run.rglob("*model_states.pt"):
        corpus.edit(path, change)
    result = ckpt("convert-zero", run, folder / "out.safetensors", "--json").expect(0)
    return load_file(folder / "out.safetensors"), result.kinds("warnings")


@pytest.mark.parametrize("saved_as", [lambda view: view, torch.clone, torch.Tensor.contiguous])
def test_one_address_is_not_yet_a_tie(saved_as, tmp_path):
    square = torch.zeros(40, 40)
    square[3, 20] = 1  # both ends equal those of its transpose
    wide = torch.arange(12.0).view(3, 4)
    views = {"a": square, "a_t": square.t(), "b": wide[:, :2], "b_flat": wide.view(-1)[:6].view(3, 2), "a_too": square}

    def add(saved):
        saved["module"].update({name: saved_as(view) for name, view in views.items()})
        saved["shared_params"] = {"a_t": "a", "b_flat": "b", "a_too": "a"}

    found, _ = converted("z1-bf16-w2", tmp_path, add)
    corpus.assert_same_bits(found, corpus.expected("z1-bf16-w2") | views)
    tensors = ckpt("inspect", tmp_path / "run", "--json").json["tensors"]
    assert {each["name"]: each["tied_to"] for each in tensors if each["tied_to"]} == {"a_too": "a"}


def test_views_of_a_trained_parameter_come_from_its_master(tmp_path):
    def views(weights):
        weight = weights["head.weight"]
        return {"turned": weight.t(), "rows": weight[2:5], "columns": weight[:, 1::2], "last": weight[-1, -1]}

    def add(saved):
        module = saved["module"]
        module.update(views(module))
        first = module["embed.weight"]
        module["across"] = first.as_strided((first.numel() + 1,), (1,))  # of two parameters, so of neither

    found, _ = converted("z1-bf16-w2", tmp_path, add)
    truth = corpus.expected("z1-bf16-w2")
    assert torch.equal(found.pop("across")[:-1], truth["embed.weight"].bfloat16().float().flatten())
    corpus.assert_same_bits(found, truth | views(truth))


@pytest.mark.parametrize("name", ["decoder.weight", "head.weight_t", "norm.weight_t"])
def test_stage_3_cannot_tell_a_view_from_a_tie_and_says_so(name, tmp_path):
    run = corpus.copy_of("z3-bf16-w3", tmp_path)
    model_file = corpus.only(run, "zero_pp_rank_0*model_states.pt")
    corpus.edit(model_file, lambda saved: saved["module"].update({name: saved["module"]["head.weight"].t()}))
    assert ckpt("convert-zero", run, tmp_path / "out.pt", "--json").expect(2).kinds("error") == ["assumed-tie"]
    ckpt("convert-zero", run, tmp_path / "out.pt", "--exclude", name, "--strict").expect(0)
    corpus.assert_same_bits(torch.load(tmp_path / "out.pt"), corpus.expected("z3-bf16-w3"))


def test_autoeps_router_alias_is_no_missing_weight(tmp_path):
    case = "autoep-z3-bf16-w4-ep2"
    found, warnings = converted(case, tmp_path, lambda saved: None)
    corpus.assert_same_bits(found, corpus.expected(case))
    assert warnings == []
    assert resizing.resize(tmp_path / "run", tmp_path / "two", 2).warnings == []  # an engine makes the alias again

    lost = {"model.layers.0.mlp.shared_experts.gate.weight": torch.empty(0), "model.gate.gate.weight": torch.empty(0)}
    corpus.edit(corpus.only(tmp_path / "run", "zero_pp_rank_0*model_states.pt"), lambda s: s["module"].update(lost))
    (problem,) = ckpt("convert-zero", tmp_path / "run", tmp_path / "x.pt", "--json").expect(2).json["error"]["problems"]
    assert {each["name"] for each in problem["tensors"]} == lost.keys()
