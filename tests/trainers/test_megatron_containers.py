"""Megatron's names are known by the tensors, whichever trainer or format holds them."""

import argparse
import json
import re

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from support import corpus, trainers
from support.cli import ckpt
from support.megatron_runs import (
    STEP,
    args_of,
    assert_megatrons_logits,
    base_of,
    exported,
    refused,
    save_dcp,
    save_torch_dist,
    weights_of,
)

CASE = "qwen3-moe"
CONFIG = {"num_attention_heads": 4, "num_query_groups": 2, "kv_channels": 8, "layernorm_epsilon": 1e-6}
CONFIG |= {"normalization": "RMSNorm", "position_embedding_type": "rope", "rotary_base": 500}
CONFIG |= {"moe_router_topk": 2, "moe_router_pre_softmax": False, "seq_length": 64}
SILU = {"gated_linear_unit": True, "activation_func": {"_target_": "torch.nn.functional.silu", "_call_": False}}


def prefixed(prefix):
    return {prefix + name: each for name, each in weights_of(CASE).items()}


def bridge(folder, settings):
    save_torch_dist(folder / STEP, weights_of(CASE))
    (folder / STEP / "run_config.yaml").write_text(yaml.safe_dump({"model": settings | SILU}))
    return folder / STEP


def bridge_nested(folder, settings):
    outer = {key: each for key, each in settings.items() if key.startswith(("rotary", "position", "seq"))}
    step = bridge(folder, {})
    inner = {key: each for key, each in settings.items() if key not in outer} | SILU
    (step / "run_config.yaml").write_text(yaml.safe_dump({"model": outer | {"transformer": inner}}))
    return step


def verl(folder, settings):
    actor = folder / "global_step_1/actor"
    save_torch_dist(actor / "dist_ckpt", weights_of(CASE))
    (actor / "transformer_config.json").write_text(json.dumps(settings))
    return actor / "dist_ckpt"


def nemo_2(folder, settings):
    save_torch_dist(folder / "weights", prefixed("module."))
    (folder / "context").mkdir()
    (folder / "context/model.yaml").write_text(yaml.safe_dump({"config": settings | SILU}))
    return folder


def nemo_1(folder, settings):
    save_torch_dist(folder / "model_weights", prefixed("model."))
    settings = settings | {"mcore_gpt": True, "activation": "fast-swiglu", "normalization": "rmsnorm"}
    (folder / "model_config.yaml").write_text(yaml.safe_dump(settings))
    return folder


def megatron_fsdp(folder, settings):
    model = {}
    for name, each in prefixed("module.").items():
        is_gated = name.endswith("linear_fc1.weight")
        model |= (
            {name + end: half.clone() for end, half in zip(("_w", "_v"), each.chunk(2), strict=True)}
            if is_gated
            else {name: each}
        )
    save_dcp({"model": model, "args": argparse.Namespace(**args_of(CASE) | settings), "iteration": 1}, folder / STEP)
    return folder / STEP


def joined_by_torch(folder, settings):
    dcp_to_torch_save(megatron_fsdp(folder, settings), folder.parent / "joined.pt")
    return folder.parent / "joined.pt"


every_container = pytest.mark.parametrize(
    "save", [bridge, bridge_nested, verl, nemo_2, nemo_1, megatron_fsdp, joined_by_torch]
)


@every_container
def test_its_settings_give_the_config(save, tmp_path):
    assert_megatrons_logits(CASE, exported(save(tmp_path / "run", CONFIG), tmp_path))


@every_container
def test_its_settings_outweigh_a_base(save, tmp_path):
    base = base_of(CASE, tmp_path, rope_theta=1e6, norm_topk_prob=False)
    assert_megatrons_logits(CASE, exported(save(tmp_path / "run", CONFIG), tmp_path, "--base", base))


@every_container
def test_a_setting_that_no_config_can_express_is_found(save, tmp_path):
    run = save(tmp_path / "run", CONFIG | {"rotary_interleaved": True})
    problem = refused(run, tmp_path, "--base", base_of(CASE, tmp_path))
    assert (problem["kind"], "rotary_interleaved" in problem["message"]) == ("setting-ignored", True)


def test_a_file_of_bare_weights_needs_a_config(tmp_path):
    save_file(weights_of(CASE), file := tmp_path / "bare.safetensors")
    assert refused(file, tmp_path)["kind"] == "no-base"
    assert_megatrons_logits(CASE, exported(file, tmp_path, "--base", base_of(CASE, tmp_path)))


def test_the_stacked_layers_of_torch_dist_in_one_file(tmp_path):
    case = "megatron-dist-llama"
    dcp_to_torch_save(trainers.run_of(case) / STEP, file := tmp_path / "joined.pt")
    trainers.assert_same_logits(case, exported(file, tmp_path, "--base", trainers.CASES / case / "base"))


@pytest.mark.parametrize("case", ["qwen2-moe", "deepseek-v3", "gpt-oss"])
def test_transformer_engines_names_for_grouped_experts_and_fused_norms(case, tmp_path):
    def fused(name):
        name = re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", name)
        return re.sub(r"(q|kv)_layernorm\.", r"linear_\1_up_proj.layer_norm_", name)

    weights = {fused(name): each for name, each in weights_of(case).items()}
    assert any(name.endswith("experts.linear_fc1.weight3") for name in weights)
    torch.save({"model": weights, "args": argparse.Namespace(**args_of(case))}, file := tmp_path / "model.pt")
    assert_megatrons_logits(case, exported(file, tmp_path))


@pytest.mark.parametrize("saved_as", [torch.float32, torch.int16])
def test_masters_are_rebuilt_from_their_remainders(saved_as, tmp_path):
    masters = weights_of(CASE)
    bits = {name: each.view(torch.int32) for name, each in masters.items()}
    # Transformer Engine rounds a tie away from zero, so that the remainder's sign tells which way it went.
    own = {name: ((each + 0x8000) >> 16).short().view(torch.bfloat16) for name, each in bits.items()}
    remainders = {f"optimizer.state.param.{name}": each.short().to(saved_as) for name, each in bits.items()}
    run = save_torch_dist(tmp_path / STEP, own | remainders, args_of(CASE))
    ckpt("convert-zero", run, tmp_path / "out.safetensors", "--strict").expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), masters)
    ckpt("export", run, tmp_path / "half.safetensors", "--strict", "--without-masters").expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "half.safetensors"), own)


def test_masters_in_another_order_are_not_used(tmp_path):
    masters = weights_of(CASE)
    state = {
        f"optimizer.state.param.{name}": each.flip(0) if name.endswith("linear_fc1.weight") else each
        for name, each in masters.items()
    }
    run = save_torch_dist(
        tmp_path / STEP, {name: each.bfloat16() for name, each in masters.items()} | state, args_of(CASE)
    )
    result = ckpt("convert-zero", run, tmp_path / "out.safetensors", "--json").expect(2)
    assert result.kinds("error") == ["masters-differ-from-copy"]


def test_a_base_under_the_same_names_only_fills_what_was_not_saved(tmp_path):
    weights = weights_of(CASE)
    save_file(weights, tmp_path / "start.safetensors")
    trained = {name: each + 1 for name, each in weights.items() if "router" not in name}
    save_file(trained, tmp_path / "trained.safetensors")
    out = tmp_path / "out.safetensors"
    ckpt("convert-zero", tmp_path / "trained.safetensors", out, "--base", tmp_path / "start.safetensors").expect(0)
    corpus.assert_same_bits(load_file(out), weights | trained)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bare_weights_whose_norms_are_stored_minus_one_are_refused(dtype, tmp_path):
    weights = {name: each.to(dtype) for name, each in weights_of("llama3-centred").items()}
    save_file(weights, file := tmp_path / "bare.safetensors")
    problem = refused(file, tmp_path, "--base", base_of("llama3-centred", tmp_path))
    assert (problem["kind"], "minus one" in problem["message"]) == ("setting-unknown", True)
