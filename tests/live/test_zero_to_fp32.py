"""`ckpt_cli.zero_to_fp32` against the installed DeepSpeed's own."""

import inspect
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, TimeoutError
from functools import partial

import pytest
import torch
from deepspeed.utils import zero_to_fp32 as stock
from safetensors.torch import load_file
from torch import nn

from ckpt_cli import CkptError, DamagedError
from ckpt_cli import zero_to_fp32 as ours
from ckpt_cli.core.publish.transaction import Transaction
from support import corpus
from support.small_models import model_of

CASES = ["z2-bf16-w3-tied", "z2-bf16-w3-frozen", "z2-bf16-w3-buffers", "z3-bf16-w4-frozen-tied", "z3-bf16-w3-groups"]
TAGS = corpus.source("z2-bf16-w2-three-tags")


def ties(state):
    return {frozenset(name for name in state if state[name] is tensor) for tensor in state.values()}


def as_fp32(state):
    """DeepSpeed leaves frozen parameters in 16 bits."""
    tensors = {name: each.contiguous() for name, each in state.items()}
    return {name: each.float() if each.is_floating_point() else each for name, each in tensors.items()}


@pytest.mark.parametrize("name", [name for name in ours.__all__ if name.islower()])
def test_signatures(name):
    def signature(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters if each.kind != each.KEYWORD_ONLY]

    assert signature(ours) == signature(stock)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("exclude_frozen", "lazy_mode"), [(False, False), (True, False), (False, True)])
def test_state_dicts(case, exclude_frozen, lazy_mode):
    arguments = corpus.source(case), None, exclude_frozen, lazy_mode
    found, wanted = (each.get_fp32_state_dict_from_zero_checkpoint(*arguments) for each in (ours, stock))
    corpus.assert_same_bits({name: each.contiguous() for name, each in found.items()}, as_fp32(wanted))
    assert (type(found), ties(found)) == (type(wanted), ties(wanted))
    assert list(found) == list(wanted) or case.endswith("groups")  # whose optimizer has an order of its own
    for name, each in found.items():
        assert (torch.is_tensor(each), each.shape) == (torch.is_tensor(wanted[name]), wanted[name].shape)
        assert each.dtype == each.contiguous().dtype


@pytest.mark.parametrize(("folder", "tag"), [(TAGS, "best"), (TAGS / "best", ""), ("elsewhere", TAGS / "best")])
def test_tags(folder, tag):
    found, wanted = (each.get_fp32_state_dict_from_zero_checkpoint(folder, tag) for each in (ours, stock))
    corpus.assert_same_bits(found, wanted)


@pytest.mark.parametrize(
    ("folder", "tag", "error"),
    [(TAGS / "best", None, ValueError), ("absent", None, ValueError), (TAGS, "worst", FileNotFoundError)],
)
def test_no_checkpoint_raises_what_deepspeed_raises(folder, tag, error):
    for module in (ours, stock):
        with pytest.raises(error):
            module.get_fp32_state_dict_from_zero_checkpoint(folder, tag)


@pytest.mark.parametrize("case", ["z3-bf16-w4-frozen-tied", "hf-gpt2-tied-z2"])
@pytest.mark.parametrize(
    "arguments", [(), (None, True), ("20KB",), (20_000, True), ("5GB", False, None, True)], ids=str
)
def test_output_files(tmp_path, monkeypatch, case, arguments):
    monkeypatch.setattr(stock.gc, "collect", lambda: 0)  # it takes longer than all the rest
    run = next(corpus.source(case).rglob("latest")).parent
    for module, out in ((ours, tmp_path / "ours"), (stock, tmp_path / "stock")):
        out.mkdir()
        for name in ("pytorch_model.bin", "model-00001-of-00099.safetensors", "config.json"):
            (out / name).write_text("earlier")
        assert module.convert_zero_checkpoint_to_fp32_state_dict(run, out, *arguments) is None
    assert sorted(os.listdir(tmp_path / "ours")) == sorted(os.listdir(tmp_path / "stock"))
    for path in (tmp_path / "ours").iterdir():
        both = path, tmp_path / "stock" / path.name
        if path.name == "config.json":
            assert path.read_text() == "earlier"
        elif path.suffix == ".json":
            found, wanted = (json.loads(each.read_text()) for each in both)
            assert found["weight_map"] == wanted["weight_map"]
            assert found["metadata"].items() >= wanted["metadata"].items()
        else:
            found, wanted = map(torch.load if path.suffix == ".bin" else load_file, both)
            corpus.assert_same_bits(found, wanted)
            assert ties(found) == ties(wanted)


def test_a_conversion_waits_for_another_into_the_same_folder(tmp_path):
    with ThreadPoolExecutor() as pool:
        with Transaction(tmp_path / "out"):
            waiting = pool.submit(ours.convert_zero_checkpoint_to_fp32_state_dict, TAGS, tmp_path / "out")
            with pytest.raises(TimeoutError):
                waiting.result(0.5)
        waiting.result()
    written = torch.load(tmp_path / "out" / "pytorch_model.bin")
    corpus.assert_same_bits(written, corpus.expected("z2-bf16-w2-three-tags"))


def test_loading_into_a_model():
    best = corpus.expected("z2-bf16-w2-three-tags", "expected_best.safetensors")
    for module in (ours, stock):
        model = model_of(best)
        assert module.load_state_dict_from_zero_checkpoint(model, TAGS, "best") is model
        corpus.assert_same_bits(model.state_dict(), best)
    model = model_of(best | {"new_head": torch.ones(1)})
    with pytest.raises(CkptError, match="new_head"):
        ours.load_state_dict_from_zero_checkpoint(model, TAGS, "best")
    assert not any(each.any() for each in model.buffers())
    ours.load_state_dict_from_zero_checkpoint(model, TAGS, "best", strict=False)
    corpus.assert_same_bits(model.state_dict(), best | {"new_head": torch.zeros(1)})
    with pytest.raises(CkptError, match="Nothing loads"):
        ours.load_state_dict_from_zero_checkpoint(nn.Linear(2, 2), TAGS, strict=False)


@pytest.mark.parametrize(
    ("case", "kind"), [("z3-bf16-w2-left-out", "missing-weights"), ("z3-bf16-w2-exclude-frozen", "frozen-not-saved")]
)
def test_what_deepspeed_drops_without_a_word_is_refused(tmp_path, case, kind):
    run, get = corpus.source(case), ours.get_fp32_state_dict_from_zero_checkpoint
    convert = partial(ours.convert_zero_checkpoint_to_fp32_state_dict, output_dir=tmp_path / "out")
    for call in (get, partial(get, lazy_mode=True), convert):
        with pytest.raises(CkptError, match="allow_missing=True") as raised:
            call(run)
        assert (raised.value.kind, (tmp_path / "out").exists()) == (kind, False)
    with pytest.warns(UserWarning, match="no values|frozen"):
        found, _ = get(run, allow_missing=True), convert(run, allow_missing=True)
    wanted = as_fp32(stock.get_fp32_state_dict_from_zero_checkpoint(run))
    corpus.assert_same_bits(found, wanted)
    corpus.assert_same_bits(torch.load(tmp_path / "out" / "pytorch_model.bin"), wanted)


def test_extra_state_is_kept(tmp_path):
    run = corpus.source("z2-bf16-w2-extra-state")
    found = ours.get_fp32_state_dict_from_zero_checkpoint(run)
    wanted = as_fp32(stock.get_fp32_state_dict_from_zero_checkpoint(run))
    corpus.assert_same_bits({name: found.pop(name) for name in wanted}, wanted)
    own = torch.load(corpus.only(run, "*model_states.pt"), weights_only=False)["module"]
    assert list(found) == [name for name in own if name.endswith("_extra_state")] != []
    with pytest.raises(CkptError) as raised:
        ours.convert_zero_checkpoint_to_fp32_state_dict(run, tmp_path / "out", safe_serialization=True)
    assert raised.value.kind == "extra-state-dropped"


def test_diverged_weights_are_refused(tmp_path):
    run = corpus.copy_of("z3-fp32-w2", tmp_path)
    shard = corpus.only(run, "*pp_rank_0_*optim_states.pt")
    corpus.edit(shard, lambda saved: saved["optimizer_state_dict"]["fp32_flat_groups"][0].data[5:9].fill_(torch.nan))
    for call in (
        partial(ours.get_fp32_state_dict_from_zero_checkpoint, run),
        partial(ours.get_fp32_state_dict_from_zero_checkpoint, run, lazy_mode=True),
        partial(ours.convert_zero_checkpoint_to_fp32_state_dict, run, tmp_path / "out"),
        partial(ours.load_state_dict_from_zero_checkpoint, model_of(corpus.expected("z3-fp32-w2")), run),
    ):
        with pytest.raises(CkptError) as raised:
            call()
        assert (raised.value.kind, (tmp_path / "out").exists()) == ("non-finite", False)


def test_lazy_tensors_come_only_from_files_that_were_checked(tmp_path):
    run = corpus.copy_of("z3-fp32-w2", tmp_path)
    state = ours.get_fp32_state_dict_from_zero_checkpoint(run, lazy_mode=True)
    corpus.flip_master_bit(corpus.only(run, "*pp_rank_0_*optim_states.pt"))
    with pytest.raises(CkptError, match="changed"):
        as_fp32(state)
    with pytest.raises(DamagedError, match="CRC"):
        ours.get_fp32_state_dict_from_zero_checkpoint(run, lazy_mode=True)


def test_converting_imports_no_framework(tmp_path):
    script = (
        "import sys; from ckpt_cli.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as convert;"
        "convert(*sys.argv[1:]); assert not {'torch', 'deepspeed'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, TAGS, tmp_path], check=True)
    corpus.assert_same_bits(torch.load(tmp_path / "pytorch_model.bin"), corpus.expected("z2-bf16-w2-three-tags"))
