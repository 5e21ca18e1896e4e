import argparse
import pickle

import pytest
import torch
from torch import nn

import ckpt_cli
from ckpt_cli import CkptError, DamagedError
from support import corpus
from support.ranks import run_ranks
from support.small_models import Net, Stateful, load_into_engine, saved, transpose_up


class Tripwire:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("case", ["z3-bf16-w4-frozen-tied", "z2-bf16-w3-zero-sized", "z1-fp32-w2-batchnorm"])
def test_load_state_dict(case):
    corpus.assert_same_bits(ckpt_cli.load_state_dict(corpus.source(case)), corpus.expected(case))
    narrow = {name: t.bfloat16() if t.is_floating_point() else t for name, t in corpus.expected(case).items()}
    corpus.assert_same_bits(ckpt_cli.load_state_dict(corpus.source(case), dtype=torch.bfloat16), narrow)


def test_ties_and_module_versions_are_kept(tmp_path):
    model = Net(tied=True)
    state = ckpt_cli.load_state_dict(saved(tmp_path / "a.pt", model))
    assert state["lm_head.weight"] is state["embed.weight"]
    assert state._metadata == model.state_dict()._metadata


def test_missing_values_are_refused(tmp_path):
    path = saved(tmp_path / "a.pt", Net().state_dict() | {"embed.weight": torch.empty(0)})
    with pytest.raises(CkptError, match="hollow"):
        ckpt_cli.load_state_dict(path)
    with pytest.warns(UserWarning, match="hollow"):
        assert "embed.weight" not in ckpt_cli.load_state_dict(path, allow_missing=True)


def test_load_checkpoint_of_a_lightning_run():
    loaded = ckpt_cli.load_checkpoint(corpus.source("lightning-z2"))
    assert loaded["state_dict"].pop("calibrators.0._extra_state") is not None
    corpus.assert_same_bits(loaded["state_dict"], corpus.expected("lightning-z2"))
    assert {"epoch", "global_step", "hyper_parameters", "pytorch-lightning_version"} <= loaded.keys()


def test_client_state_is_inert_unless_trusted(tmp_path):
    rest = {
        "args": argparse.Namespace(lr=torch.ones(2)),
        "wire": Tripwire(tmp_path / "ran"),
        "seen": {1, 2},
        "raw": b"\xff",
    }
    path = saved(tmp_path / "a.pt", {"state_dict": Net().state_dict(), **rest})
    loaded = ckpt_cli.load_checkpoint(path)
    assert (loaded["seen"], loaded["raw"], loaded["args"].class_name) == ({1, 2}, b"\xff", "argparse.Namespace")
    assert not (tmp_path / "ran").exists()
    loaded = ckpt_cli.load_checkpoint(path, trusted=True)
    loaded["wire"].close()
    assert loaded["args"].lr.tolist() == [1, 1]
    assert (tmp_path / "ran").exists()


def test_objects_as_tensors(tmp_path):
    value = {
        "step": 3,
        "t": (None, 1.5, b"x", frozenset("a"), bytearray(b"y")),
        "dtype": torch.half,
        "size": torch.Size([2]),
    }
    tensor = ckpt_cli.object_to_tensor(value)
    assert (tensor.dtype, pickle.loads(tensor.numpy().tobytes())) == (torch.uint8, value)
    for trusted in (False, True):
        assert ckpt_cli.tensor_to_object(tensor, trusted=trusted) == value
        inner = [torch.arange(6).reshape(2, 3).T.bfloat16(), torch.tensor(True), torch.empty(0, 2)]
        torch.testing.assert_close(ckpt_cli.tensor_to_object(ckpt_cli.object_to_tensor(inner), trusted=trusted), inner)
    assert ckpt_cli.tensor_to_object(ckpt_cli.object_to_tensor(Tripwire(tmp_path / "ran"))).class_name.endswith("open")
    assert not (tmp_path / "ran").exists()
    for bad in (tensor.float(), tensor[:-9]):
        with pytest.raises(CkptError):
            ckpt_cli.tensor_to_object(bad)


@pytest.mark.parametrize("form", ["dict", "a.pt", "a.safetensors"])
def test_a_partial_load_skips_other_shapes(tmp_path, form):
    state, model = Net(depth=4).state_dict(), Net(vocabulary=9)
    wanted = {name: state[name] if "layers" in name else t.clone() for name, t in model.state_dict().items()}
    report = ckpt_cli.load_into(model, state if form == "dict" else saved(tmp_path / form, state), strict=False)
    corpus.assert_same_bits(model.state_dict(), wanted)
    assert [key.name for key in report.shape_mismatch] == ["embed.weight", "lm_head.weight"]
    assert (report.loads, report.missing_keys, len(report.unexpected_keys)) == (False, [], 12)


@pytest.mark.parametrize(
    "options",
    [
        {"rename": r"^policy\.="},
        {"rename": {r"^policy\.": ""}},
        {"auto_rename": True},
        {"post_process": lambda state: {name[7:]: tensor for name, tensor in state.items()}},
    ],
)
def test_renaming(tmp_path, options):
    source, model = Net(), Net()
    path = saved(tmp_path / "a.pt", nn.ModuleDict({"policy": source}))
    with pytest.raises(CkptError, match=r"(?s)Nothing loads.*rename=r'\^policy"):
        ckpt_cli.load_into(model, path)
    assert ckpt_cli.load_into(model, path, strict=True, **options).loads_strictly
    corpus.assert_same_bits(model.state_dict(), source.state_dict())


def test_a_refusal_leaves_the_model_untouched(tmp_path):
    model = Net()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for options in ({}, {"strict": True}, {"min_coverage": 0.99}):
        with pytest.raises(CkptError, match="Transposed"):
            ckpt_cli.load_into(model, transpose_up(Net().state_dict()), **options)
    path = saved(tmp_path / "a.pt", Net())
    corpus.flip_bit(path, corpus.entry_offset(path, f"data/{len(before) - 1}"))
    for load in (lambda: ckpt_cli.load_into(model, path), lambda: ckpt_cli.load_state_dict(path)):
        with pytest.raises(DamagedError, match="CRC"):
            load()
    corpus.assert_same_bits(model.state_dict(), before)


def test_extra_state_is_restored(tmp_path):
    model = nn.Sequential(Stateful(), Stateful(torch.zeros(1)), Stateful())
    source = nn.Sequential(Stateful({"n": [1, 2]}), Stateful(torch.ones(5)), Stateful(argparse.Namespace(a=1)))
    with pytest.warns(UserWarning, match="2._extra_state holds objects"):
        ckpt_cli.load_into(model, saved(tmp_path / "a.pt", source), accept="inert")
    assert (model[0].kept, model[1].kept.tolist()) == ({"n": [1, 2]}, [1] * 5)
    ckpt_cli.load_into(model, tmp_path / "a.pt", trusted=True)
    assert model[2].kept == argparse.Namespace(a=1)


def test_a_model_whose_state_dict_is_made_by_hooks():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    source, model = Net(), Net()
    model.layers[0] = checkpoint_wrapper(model.layers[0])
    model.register_state_dict_post_hook(
        lambda _, state, *rest: state.update({"embed.weight": state["embed.weight"] * 1})
    )
    ckpt_cli.load_into(model, source.state_dict(), strict=True)
    corpus.assert_same_bits(model.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    ("settings", "is_bare"),
    [
        ({"stage": 0}, True),
        ({"stage": 2, "round_robin_gradients": True}, False),
        ({"stage": 1, "round_robin_gradients": True}, True),
        ({"stage": 3}, False),
    ],
)
def test_an_engine_keeps_the_loaded_weights_through_a_step(tmp_path, settings, is_bare):
    source = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3), nn.Linear(3, 3))
    wanted = {name: tensor.bfloat16().float().tolist() for name, tensor in source.state_dict().items()}
    path = saved(tmp_path / "a.pt", source)
    assert run_ranks(load_into_engine, settings, is_bare, str(path), folder=tmp_path) == [(1, wanted, wanted)] * 2
