"""The functions do what was asked or raise, and what they return has a public type."""

import inspect
import typing

import numpy as np
import pytest
import torch
from torch import nn

import ckpt_cli
from ckpt_cli import CkptError, Restorer, load_checkpoint, load_into, load_state_dict, resume, save, zero_to_fp32
from support import corpus
from support.small_models import Net, saved

RUN = corpus.source("z2-bf16-w2-three-tags")
MODEL = nn.Linear(2, 2)
OPTIMIZER = torch.optim.SGD(MODEL.parameters())
SCHEDULER = torch.optim.lr_scheduler.StepLR(OPTIMIZER, 1)
SLIPS = {
    "tag='best'": lambda: load_into(MODEL, RUN, "best"),
    "tag=1000": lambda: load_into(MODEL, RUN, 1000),
    "model is of the type": lambda: load_into(RUN, MODEL),
    "post_process is of the type str": lambda: load_into(MODEL, RUN, False, (), "best"),
    "min_coverage=95": lambda: load_into(MODEL, RUN, min_coverage=95),
    "`tag` cannot take effect": lambda: load_into(MODEL, MODEL.state_dict(), tag="best"),
    "`key` cannot take effect": lambda: load_into(MODEL, MODEL.state_dict(), key="ema"),
    "is open already": lambda: load_state_dict(ckpt_cli.open_checkpoint(RUN), "best"),
    "trusted must be": lambda: load_checkpoint(RUN, trusted="no"),
    "trusted must be True": lambda: ckpt_cli.tensor_to_object(ckpt_cli.object_to_tensor(1), trusted="false"),
    "dtype=torch.float16": lambda: save({}, "a.pt", torch.float16),
    "cannot cast a whole Linear": lambda: save(MODEL, "a.pt", dtype="bf16"),
    "names a safetensors file": lambda: save(MODEL.state_dict(), "a.safetensors"),
    "is not a kind of refusal": lambda: load_state_dict(RUN, accept="truncated"),
    "no run resumes from NaN": lambda: Restorer("run", MODEL, accept="non-finite"),
    "ignore_args has no effect": lambda: Restorer("run", MODEL, ignore_args=["lr"]),
    "retries must be": lambda: save({}, "a.pt", True, "bf16"),
    "the path is of the type dict": lambda: save("a.pt", {}),
    "engine is of the type Linear": lambda: resume(MODEL, "run"),
    "scaler is of the type int": lambda: Restorer("run", MODEL, OPTIMIZER, SCHEDULER, 500),
    "optimizer is of the type StepLR": lambda: Restorer("run", MODEL, SCHEDULER, OPTIMIZER),
    "every must be": lambda: Restorer("run", MODEL, every=True),
    "model is of the type str": lambda: Restorer(MODEL, "run"),
    "safe_serialization must be": lambda: zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(RUN, "o", 9, "best"),
    "is not a size": lambda: zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(RUN, "o", "best"),
    "tag must be": lambda: zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(RUN, True),
}


@pytest.mark.parametrize("words", SLIPS)
def test_an_argument_in_the_wrong_place_raises(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CkptError, match=words) as raised:
        SLIPS[words]()
    assert (raised.value.kind, list(tmp_path.iterdir())) == ("usage", [])


def test_flags_may_be_numbers_and_an_open_checkpoint_may_be_named_again():
    for strict in (0, 1, None, np.True_):
        assert load_into(MODEL, {"state_dict": MODEL.state_dict()}, strict, key="state_dict").loads
    best = load_state_dict(ckpt_cli.open_checkpoint(RUN, "best"), "best")
    corpus.assert_same_bits(best, corpus.expected("z2-bf16-w2-three-tags", "expected_best.safetensors"))


@pytest.mark.parametrize("case", ["z2-bf16-w3-tied", "z3-bf16-w4-frozen-tied", "hf-gpt2-tied-z3"])
@pytest.mark.parametrize("dtype", [None, "bf16"])
def test_tied_names_are_one_object(case, dtype):
    tensors = ckpt_cli.open_checkpoint(corpus.source(case)).tensors
    ties = {name: tensor.tied_to for name, tensor in tensors.items() if tensor.tied_to}
    state = load_state_dict(corpus.source(case), dtype=dtype)
    assert ties
    assert all(state[name] is state[first] for name, first in ties.items())


def test_what_stays_on_the_meta_device_is_named_at_the_callers_line(tmp_path):
    with torch.device("meta"):
        model = Net()
        model.register_buffer("angles", torch.ones(2), persistent=False)
    with pytest.warns(UserWarning, match="angles, which would stay on the meta device") as caught:
        load_into(model, saved(tmp_path / "a.pt", Net()), strict=False)
    assert caught[0].filename == __file__


def hints_of(public):
    members = [public]
    if inspect.isclass(public):
        own = [each for name, each in vars(public).items() if name == "__init__" or name[0] != "_"]
        members += filter(inspect.isfunction, (getattr(each, "fget", getattr(each, "func", each)) for each in own))
    for member in members:
        hints = typing.get_type_hints(member)
        yield from hints.values() if inspect.isclass(member) else [hints.get("return")]


def test_hints_resolve_and_returned_types_are_exported():
    exported = [getattr(ckpt_cli, name) for name in ckpt_cli.__all__]
    pending = [each for each in exported if each.__module__.startswith("ckpt_cli.live")]
    pending += [getattr(zero_to_fp32, name) for name in zero_to_fp32.__all__]
    seen = set()
    while pending:
        each = pending.pop()
        pending += typing.get_args(each)
        is_ours = not typing.get_args(each) and getattr(each, "__module__", "").startswith("ckpt_cli")
        if is_ours and each not in seen and each is not ckpt_cli.Checkpoint:
            seen.add(each)
            pending += hints_of(each)
    assert {ckpt_cli.Resumed, ckpt_cli.Match, ckpt_cli.Cause} <= seen
    assert [each for each in seen if inspect.isclass(each) and each not in exported] == []
