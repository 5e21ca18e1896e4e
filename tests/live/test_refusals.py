"""A live call gives the whole, right model or raises. Each refusal leaves the model, and the saves, as they were."""

import argparse
import copy
import dataclasses
import re
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import ckpt_cli
from ckpt_cli import CkptError, RefusedError, Restorer, load_checkpoint, load_into, load_state_dict, save
from support import corpus, trainers
from support.cli import ckpt
from support.small_models import Net, Stateful, saved

NAME = "model_optim_rng.pt"  # as Megatron calls a rank's file
LLAMA = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def _no_warning_goes_unexpected():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning, module=re.escape(__name__))
        yield


def values_of(model):
    state = model.state_dict()
    return {name: each.clone() for name, each in state.items() if torch.is_tensor(each) and not each.is_meta}


def refusal(model, source, **options):
    before = values_of(model)
    with pytest.raises(CkptError) as raised:
        load_into(model, source, **options)
    corpus.assert_same_bits(values_of(model), before)
    return raised.value


def with_value(value, model=None):
    """The value lies in the last tensor, so that all others would have been copied by then."""
    state = (model or Net()).state_dict()
    state["lm_head.weight"][7, 1] = value
    return state


def with_meta_buffer():
    model = Net()
    model.register_buffer("angles", torch.ones(2, device="meta"), persistent=False)
    return model


def as_one_rank(state):
    return {"model": state, "args": argparse.Namespace(tensor_model_parallel_size=2)}


SITUATIONS = {
    "tie-differs": lambda: (Net(tied=True), Net().state_dict()),
    "inert": lambda: (Stateful(), Stateful(argparse.Namespace(a=1)).state_dict()),
    "no-values": lambda: (with_meta_buffer(), Net().state_dict()),
    "non-finite": lambda: (Net(), with_value(torch.nan)),
    "overflow": lambda: (Net().half(), with_value(7e4)),
    "hollow": lambda: (Net(), Net().state_dict() | {"embed.weight": torch.empty(0)}),
    "one-rank": lambda: (Net(), as_one_rank(Net().state_dict())),
}


@pytest.mark.parametrize("kind", SITUATIONS)
def test_load_into_refuses_until_the_kind_is_accepted(tmp_path, kind):
    model, state = SITUATIONS[kind]()
    path = saved(tmp_path / NAME, state)
    error = refusal(model, path)
    assert (type(error), error.kind) == (RefusedError, kind)
    assert f'accept="{kind}"' in error.hint
    assert refusal(model, path, accept="unused-rule").kind == kind
    with pytest.warns(UserWarning, match=NAME):
        name = load_into(model, path, accept=kind).loaded[1]
    own = model.state_dict()[name]
    assert torch.equal(own, state.get("model", state)[name].to(own))


@pytest.mark.parametrize("kind", ["tie-differs", "non-finite", "overflow"])
@pytest.mark.parametrize("options", [{}, {"strict": False}, {"min_coverage": 0.5}, {"post_process": dict}], ids=str)
def test_neither_a_partial_load_nor_a_dict_lets_wrong_values_through(kind, options):
    assert refusal(*SITUATIONS[kind](), **options).kind == kind


@pytest.mark.parametrize("kind", ["inert", "non-finite", "overflow", "hollow", "one-rank"])
@pytest.mark.parametrize("load", [load_state_dict, load_checkpoint])
def test_a_state_dict_is_refused_until_the_kind_is_accepted(tmp_path, load, kind):
    path, dtype = saved(tmp_path / NAME, SITUATIONS[kind]()[1]), "fp16" if kind == "overflow" else None
    with pytest.raises(RefusedError) as raised:
        load(path, dtype=dtype)
    assert [each.kind for each in raised.value.problems] == [kind]
    with pytest.warns(UserWarning, match=NAME):
        assert load(path, dtype=dtype, accept=[kind])


def test_what_was_accepted_on_opening_need_not_be_accepted_again(tmp_path):
    run = corpus.copy_of("z2-bf16-w2-three-tags", tmp_path)
    shard = corpus.only(run / "best", "*pp_rank_0_*optim_states.pt")
    corpus.edit(shard, lambda each: each["optimizer_state_dict"]["single_partition_of_fp32_groups"][0].data.add_(1))
    with pytest.raises(RefusedError) as raised:
        load_state_dict(run, "best")
    opened = ckpt_cli.open_checkpoint(run, "best", accept=[each.kind for each in raised.value.problems])
    with pytest.warns(UserWarning, match="master"):
        assert load_state_dict(opened).keys() == corpus.expected("z2-bf16-w2-three-tags").keys()


def test_equal_values_under_tied_names_and_a_mask_are_healthy(tmp_path):
    source, model = Net(tied=True), Net(tied=True).half()
    for each in (source, model):
        each.register_buffer("mask", torch.full((3, 3), torch.finfo(each.embed.weight.dtype).min).triu(1))
        each.register_buffer("best", torch.tensor(torch.inf))
    load_into(model, saved(tmp_path / "a.safetensors", source))
    assert torch.equal(model.lm_head.weight, source.embed.weight.half())


@pytest.mark.parametrize(
    "state",
    [
        lambda: Net(depth=2).state_dict(),
        lambda: Net(depth=4).state_dict(),
        lambda: Net(vocabulary=9).state_dict(),
        lambda: {name.replace("layers", "blocks"): each for name, each in Net().state_dict().items()},
    ],
    ids=["fewer layers", "more layers", "another shape", "other names"],
)
def test_a_partial_load_is_asked_for(state):
    error = refusal(Net(), state())
    assert (error.kind, "strict=False" in error.hint) == ("mismatch", True)
    assert not load_into(Net(), state(), strict=False).loads
    assert refusal(Net(), state(), allow_missing=True).kind == "mismatch"


def test_what_the_caller_leaves_out_need_not_load():
    source, model = Net(vocabulary=9), Net()
    assert refusal(model, source.state_dict(), exclude="embed.*").kind == "mismatch"
    assert refusal(model, source.state_dict(), include="layers.*", strict=True).kind == "mismatch"
    assert refusal(model, Net().state_dict(), exclude="lm_head").kind == "unused-rule"
    assert refusal(model, Net(depth=2).state_dict(), include="layers.*").kind == "mismatch"
    load_into(model, source.state_dict(), include="layers.*")
    corpus.assert_same_bits(model.layers.state_dict(), source.layers.state_dict())


@pytest.mark.parametrize("spelled", ["module.{}", "_orig_mod.{}", "module._orig_mod.{}"])
def test_wrappers_are_mended_on_either_side(spelled):
    source, model, wrapped = Net(), Net(), nn.DataParallel(Net())
    state = {
        spelled.format(name.replace("attn.", "attn._orig_mod.")): each for name, each in source.state_dict().items()
    }
    for each in (model, wrapped):
        load_into(each, state)
    for each in (model, wrapped.module):
        corpus.assert_same_bits(each.state_dict(), source.state_dict())


def test_the_hubs_names_load_into_the_model_that_saved_them(tmp_path):
    config = transformers.MixtralConfig(**LLAMA, num_key_value_heads=2, num_local_experts=3)
    source, model = (transformers.MixtralForCausalLM(config) for _ in range(2))
    source.save_pretrained(tmp_path)
    (tmp_path / "config.json").unlink()
    assert load_into(model, tmp_path / "model.safetensors").is_mapped
    corpus.assert_same_bits(model.state_dict(), source.state_dict())


@pytest.mark.parametrize("case", ["torchtitan-llama", "megatron-ranks-qwen2"])
def test_a_trainers_names_load_into_transformers_model(case):
    config = transformers.AutoConfig.from_pretrained(trainers.CASES / case / "base")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    load_into(model, trainers.run_of(case))
    wanted = load_file(trainers.CASES / case / "logits.safetensors")
    torch.testing.assert_close(model(wanted["tokens"]).logits, wanted["logits"], atol=1e-5, rtol=1e-5)


def test_float8_codes_are_not_taken_for_plain_weights(tmp_path):
    state = {"up.weight": torch.ones(4, 4).to(torch.float8_e4m3fn), "up.weight_scale": torch.tensor(0.01)}
    model = nn.ModuleDict({"up": nn.Linear(4, 4, bias=False)})
    ckpt_cli.load_into(model, state)
    assert torch.equal(model["up"].weight, torch.full((4, 4), 0.01))
    state["up.weight_zero_point"] = torch.tensor(1.0)  # a scheme that is not read
    assert refusal(model, state, strict=False).kind == "quantized"
    sides = saved(tmp_path / "a.safetensors", state), saved(tmp_path / "model.pt", model)
    refused = ckpt("load-mismatch", *sides, "--exclude", "*weight_*", "--json").expect(2)
    assert refused.kinds("error") == ["quantized"]


def test_an_adapter_loads_over_a_base_once_that_is_said(tmp_path):
    def build():
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)), config)

    source, model = build(), build()
    source.save_pretrained(tmp_path)
    error = refusal(model, tmp_path, auto_rename=True)
    assert (error.kind, "allow_missing=True" in error.hint) == ("frozen-not-saved", True)
    with pytest.warns(UserWarning, match="keep the model's own"):
        load_into(model, tmp_path, auto_rename=True, allow_missing=True)
    corpus.assert_same_bits(*map(peft.get_peft_model_state_dict, (model, source)))


def test_a_save_without_frozen_weights_is_a_state_dict_only_if_it_is_an_adapter():
    with pytest.raises(RefusedError) as raised:
        load_state_dict(corpus.source("z2-bf16-w2-exclude-frozen"))
    assert raised.value.kind == "frozen-not-saved"
    assert all("lora_" in name for name in load_state_dict(corpus.source("hf-lora-z3")))


@dataclasses.dataclass
class TrainState:
    weights: dict


def diverged(tensor):
    tensor.data.view(-1)[tensor.numel() // 2] = torch.nan
    return tensor


def with_moments(model, change):
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(40)).sum().backward()
    optimizer.step()
    change(optimizer.state[model.weight]["exp_avg"])
    return {"model": model.state_dict(), "adam": optimizer.state_dict()}


def changed(model, change):
    change((model := copy.deepcopy(model)).weight)
    return model


FORMS = {
    "state dict": lambda model, change: changed(model, change).state_dict(),
    "nested": lambda model, change: {"run": {"net": changed(model, change).state_dict()}, "step": 1},
    "whole module": changed,
    "dataclass": lambda model, change: TrainState(changed(model, change).state_dict()),
    "second model": lambda model, change: {"model": model.state_dict(), "critic": changed(model, change).state_dict()},
    "average": lambda model, change: {"model": model.state_dict(), "ema": [change(model.weight.detach().clone())]},
    "own names": lambda model, change: {"params": {"w": change(model.weight.detach().clone())}},
    "loose parameter": lambda model, change: {"model": model.state_dict(), "t": change(nn.Parameter(torch.ones(())))},
    "moments": with_moments,
}


@pytest.mark.parametrize("form", FORMS)
def test_nan_never_replaces_a_sound_save(tmp_path, form):
    model, path = nn.Linear(40, 30), tmp_path / "restore.pt"
    sound, unsound = FORMS[form](model, lambda each: each), FORMS[form](model, diverged)
    for _ in range(2):
        save(sound, path)
    before = corpus.snapshot(tmp_path)
    for options in ({}, {"keep_backup": False}):
        with pytest.raises(RefusedError, match="NaN"):
            save(unsound, path, **options)
    assert corpus.snapshot(tmp_path) == before
    content = path.read_bytes()
    for _ in range(2):
        with pytest.warns(UserWarning, match="NaN"):
            save(unsound, path, accept="non-finite")
    assert path.read_bytes() != content == (tmp_path / "restore_backup.pt").read_bytes()


def test_a_diverged_file_that_was_there_does_not_become_the_backup(tmp_path):
    for step in (1, 2):
        save({"model": Net().state_dict(), "step": step}, tmp_path / "a.pt")
    corpus.edit(tmp_path / "a.pt", lambda state: state["model"]["embed.weight"].fill_(torch.nan))
    save({"model": Net().state_dict(), "step": 3}, tmp_path / "a.pt")
    assert [torch.load(tmp_path / name)["step"] for name in ("a.pt", "a_backup.pt")] == [3, 1]


def test_metrics_may_be_nan_in_a_sound_save(tmp_path):
    model = Net()
    model.register_buffer("mask", torch.full((2, 2), -torch.inf).triu(1))
    metrics = {"by_class": torch.tensor([torch.nan] * 4), "confusion": torch.full((3, 3), torch.nan)}
    state = {"model": model.state_dict(), "metrics": metrics, "loss": torch.tensor(torch.nan), "best": torch.inf}
    for step in (1, 2, 3):
        save(state | {"class_weight": torch.ones(4), "global_step": step}, tmp_path / "restore.pt")
    assert torch.load(tmp_path / "restore_backup.pt")["global_step"] == 2
    assert ckpt("restore", tmp_path, "--json").expect(0).json["global_steps"] == 3


def test_the_search_for_nan_stumbles_over_nothing_that_torch_can_save(tmp_path):
    warnings.simplefilter("ignore")  # torch calls several of these experimental
    state = {
        "int8": torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2))).state_dict(),
        "lazy": nn.LazyLinear(2),
        "odd": {
            "weight": torch.eye(2).to_sparse(),
            "rows": torch.eye(2).to_sparse_csr(),
            "meta": torch.empty(2, 2, device="meta"),
            "nested": torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
            "complex": torch.ones(2, dtype=torch.complex64),
            "float8": torch.ones(2).to(torch.float8_e4m3fn),
            "codes": torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
            "empty": torch.empty(0),
            3: None,
        },
    }
    state["itself"] = state
    for _ in range(2):
        save(state, tmp_path / "a.pt")
    assert torch.load(tmp_path / "a_backup.pt", weights_only=False).keys() == state.keys()


def test_restorer_saves_no_diverged_moments(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    restorer = Restorer(tmp_path, model, optimizer)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    diverged(optimizer.state[model.bias]["exp_avg_sq"])
    with pytest.raises(CkptError, match=r"the optimizer's state\.1\.exp_avg_sq"):
        restorer.save()
    assert not (tmp_path / "restore.pt").exists()


@pytest.mark.parametrize("kind", ["tie-differs", "overflow"])
def test_restorer_does_not_resume_into_a_model_that_would_lose_values(tmp_path, kind):
    (model, state), source = SITUATIONS[kind](), Net()
    source.load_state_dict(state)
    Restorer(tmp_path, source).save()
    before = values_of(model)
    with pytest.raises(RefusedError) as raised:
        Restorer(tmp_path, model)
    assert raised.value.kind == kind
    corpus.assert_same_bits(values_of(model), before)
    assert Restorer(tmp_path, model, accept=kind).resumed.level == "full"


@pytest.mark.parametrize("kind", ["tie-differs", "non-finite", "one-rank"])
def test_load_mismatch_writes_nothing_until_the_kind_is_accepted(tmp_path, kind):
    model, state = SITUATIONS[kind]()
    out = tmp_path / "out.pt"
    command = ("load-mismatch", saved(tmp_path / NAME, state), saved(tmp_path / "model.pt", model), "--json")
    assert ckpt(*command, "--output", out).expect(2).kinds("error") == [kind]
    assert not out.exists()
    assert ckpt(*command, "--output", out, "--accept", kind).expect(0).kinds("warnings") == [kind]
    assert torch.load(out).keys() == model.state_dict().keys()


@pytest.mark.parametrize("settings", [{"lora_alpha": 0, "init_lora_weights": False}, {}], ids=["alpha 0", "untrained"])
def test_load_mismatch_refuses_an_adapter_without_effect(tmp_path, settings):
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA))
    base.save_pretrained(tmp_path / "base")
    peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], **settings)).save_pretrained(tmp_path / "lora")
    command = ("load-mismatch", tmp_path / "lora", tmp_path / "base", "--json")
    for flags in ((), ("--output", tmp_path / "out")):
        assert ckpt(*command, *flags).expect(2).kinds("error") == ["adapter-zero"]
    assert not (tmp_path / "out").exists()
    ckpt(*command, "--output", tmp_path / "out", "--accept", "adapter-zero").expect(0)
    assert len(load_file(tmp_path / "out" / "adapter_model.safetensors")) == 4


@pytest.mark.parametrize(
    ("flags", "kind"),
    [
        (["--force"], "usage"),
        (["--model-key", "ema"], "usage"),
        (["--model-tag", "best"], "usage"),
        (["--tp-rules", "rules.json"], "usage"),
        (["--exclude", "lm_head"], "unused-rule"),
    ],
)
def test_no_flag_of_load_mismatch_is_ignored(tmp_path, flags, kind):
    command = ("load-mismatch", saved(tmp_path / "a.pt", Net()), "support.small_models:Net", "--json")
    ckpt(*command).expect(0)
    assert ckpt(*command, *flags).expect(2).kinds("error") == [kind]
