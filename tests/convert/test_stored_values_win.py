"""`--base` and `--fill` never put another model's value where the checkpoint holds a trained one."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import corpus
from support.cli import ckpt
from support.small_models import Net, names, saved

UP = "layers.1.mlp.up.weight"


def without(state, *dropped):
    return {name: each for name, each in state.items() if name not in dropped}


def fused(state):
    parts = [f"layers.1.attn.{name}.weight" for name in ("query", "key", "value")]
    return without(state, *parts) | {"layers.1.attn.qkv.weight": torch.cat([state[name] for name in parts])}


DISGUISES = {
    "renamed": lambda state: without(state, UP) | {"layers.1.mlp.w1.weight": state[UP]},
    "one subtree under a prefix": lambda state: {name.replace("layers.1", "x.1"): each for name, each in state.items()},
    "fused": fused,
    "parametrized": lambda state: without(state, UP) | {"layers.1.mlp.up.parametrizations.weight.original": state[UP]},
    "pruned": lambda state: without(state, UP) | {f"{UP}_orig": state[UP]},
    "not read": lambda state: state | {UP: state[UP].to_sparse()},
    "hollow": lambda state: state | {UP: torch.empty(0)},
}


@pytest.fixture
def base(tmp_path):
    return saved(tmp_path / "base.safetensors", Net())


@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_trained_weight_in_disguise_is_not_filled_over(disguise, base, tmp_path):
    source, out = saved(tmp_path / "a.pt", DISGUISES[disguise](dict(Net().state_dict()))), tmp_path / "out.pt"
    error = ckpt("convert-zero", source, out, "--base", base, "--json").expect(2).json["error"]
    assert "--base MODEL" not in error["hint"]
    ckpt("load-mismatch", source, base, "--fill", "--output", out).expect(1)
    assert not out.exists()


def test_the_refusal_shows_both_lists(base, tmp_path):
    source = saved(tmp_path / "a.pt", DISGUISES["renamed"](Net().state_dict()))
    error = ckpt("convert-zero", source, tmp_path / "out.pt", "--base", base, "--json").expect(2).json["error"]
    assert (error["kind"], names(error["tensors"])) == ("trained-unused", ["layers.1.mlp.w1.weight", UP])
    assert error["message"].splitlines()[1:] == ["Unused: layers.1.mlp.w1.weight", f"Taken: {UP}"]


def test_base_weights_that_fit_no_module_are_named(tmp_path):
    whole = corpus.expected("z2-bf16-w3-frozen")
    save_file(whole | {"tower.weight": torch.ones(2)}, tmp_path / "base.safetensors")
    source = corpus.source("z2-bf16-w2-exclude-frozen")
    result = ckpt("convert-zero", source, tmp_path / "out.pt", "--base", tmp_path / "base.safetensors", "--json")
    (problem,) = result.expect(2).json["error"]["problems"]
    assert (problem["kind"], names(problem["tensors"])) == ("base-unused", ["tower.weight"])


def test_weights_under_another_key_of_the_file_are_not_filled_over(base, tmp_path):
    state = Net().state_dict()
    source = saved(tmp_path / "a.pt", {"model": without(state, UP), "tuned": {UP: state[UP]}})
    refused = ckpt("convert-zero", source, tmp_path / "out.pt", "--base", base, "--json").expect(2)
    assert refused.kinds("error") == ["trained-unused"]


@pytest.mark.parametrize("prefix", ["", "module.backbone."])
def test_every_fill_is_counted_and_named(prefix, base, tmp_path):
    trained = {name: each for name, each in Net().state_dict().items() if ".norm." not in name}
    source = saved(tmp_path / "a.pt", {prefix + name: each for name, each in trained.items()})
    done = ckpt("convert-zero", source, tmp_path / "out.safetensors", "--base", base, "--strict", "--json").expect(0)
    wanted = {prefix + name: each for name, each in (load_file(base) | trained).items()}
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), wanted)
    (note,) = done.json["notes"]
    assert "Took 6 tensors" in note
    assert "layers.{0..2}.norm" in note


def test_new_keys_say_that_training_added_a_tensor(base, tmp_path):
    trained = without(Net().state_dict(), UP) | {"layers.1.mlp.gate.weight": torch.ones(2, 2)}
    convert = ("convert-zero", saved(tmp_path / "a.pt", trained), tmp_path / "out.safetensors", "--base", base)
    assert ckpt(*convert, "--json").expect(2).kinds("error") == ["trained-unused"]
    ckpt(*convert, "--new-keys", "*.gate.*").expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), load_file(base) | trained)


def test_a_tied_name_that_the_save_left_out_gets_the_trained_twin(tmp_path):
    base, trained = saved(tmp_path / "base.safetensors", Net(tied=True)), Net(tied=True).state_dict()
    source = saved(tmp_path / "a.safetensors", without(trained, "lm_head.weight"))
    ckpt("convert-zero", source, tmp_path / "out.safetensors", "--base", base).expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), trained)


def test_equal_layers_of_the_base_are_not_taken_as_tied(tmp_path):
    grown = Net().state_dict()
    grown[UP] = grown["layers.0.mlp.up.weight"].clone()
    trained = without(Net().state_dict(), UP)
    source, base = saved(tmp_path / "a.safetensors", trained), saved(tmp_path / "base.safetensors", grown)
    ckpt("convert-zero", source, tmp_path / "out.safetensors", "--base", base).expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), grown | trained)
