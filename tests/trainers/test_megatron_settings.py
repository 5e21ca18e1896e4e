"""Every setting of a Megatron run is known to be harmless, goes into the config, or is refused."""

import json

import pytest
import torch
from safetensors.torch import load_file

from ckpt_cli.core.models.families.megatron.fields import class_of
from support import corpus
from support.cli import ckpt
from support.flat_names import set_flags_in
from support.megatron_runs import (
    FAMILIES,
    args_of,
    assert_megatrons_logits,
    base_of,
    config_in,
    exported,
    refused,
    run_of,
    save_torch_dist,
    weights_of,
    with_flags,
)
from support.small_tokenizer import save_small_tokenizer

VERLS = corpus.CORPUS / "managers/verl_megatron/run/global_step_1/transformer_config.json"


def test_every_field_of_transformer_config_and_every_flag_has_a_class():
    fields = (FAMILIES / "config-fields.txt").read_text().split()
    assert len(fields) > 300
    names = {*fields, *json.loads(VERLS.read_text()), *args_of("deepseek-v3")}
    assert sorted(name for name in names if class_of(name) is None) == []
    assert class_of("scale_by_depth") is None


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("mixtral", {"rope_theta": 1e4}),
        ("mixtral", {"rms_norm_eps": 0.1, "hidden_act": "gelu"}),
        ("mixtral", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ("mixtral", {"rope_scaling": {"type": "yarn", "factor": 2.0}}),
        ("mixtral", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 9.0}}),
        ("mixtral", {"sliding_window": 2, "num_experts_per_tok": 1}),
        ("qwen2-moe", {"norm_topk_prob": True}),
        ("llama3-centred", {"rope_scaling": None}),
        ("mistral-window", {"sliding_window": None, "rope_scaling": None}),
        ("qwen2-yarn", {"use_sliding_window": False, "layer_types": None, "rope_scaling": None}),
        ("deepseek-v3", {"rope_scaling": None, "rope_interleave": False}),
        ("deepseek-v3", {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 1.0, "norm_topk_prob": False}),
        ("gpt-oss", {"swiglu_limit": 7.0, "sliding_window": 128, "rope_scaling": None}),
        ("qwen3-next", {"partial_rotary_factor": 0.25}),
        ("qwen3.5-yarn", {"partial_rotary_factor": 0.5}),
    ],
)
def test_the_runs_settings_go_into_the_config(case, settings, tmp_path):
    assert_megatrons_logits(case, exported(run_of(case), tmp_path, "--base", base_of(case, tmp_path, **settings)))


@pytest.mark.parametrize(
    ("case", "flags"),
    [
        ("mixtral", {"no_rope_freq": 2}),
        ("mixtral", {"softmax_type": "off-by-one"}),
        ("mixtral", {"softmax_scale": 1.0}),
        ("mixtral", {"activation_func_clamp_value": 7.0}),
        ("mixtral", {"attn_logit_softcapping": 30.0}),
        ("mixtral", {"glu_linear_offset": 1.0}),
        ("mixtral", {"rotary_percent": 0.5}),
        ("mixtral", {"position_embedding_type": "none"}),
        ("mixtral", {"moe_router_pre_softmax": True}),
        ("mixtral", {"moe_router_score_function": "sigmoid"}),
        ("mixtral", {"moe_router_load_balancing_type": "sinkhorn"}),
        ("mixtral", {"normalization": "LayerNorm"}),
        ("qwen3-moe", {"moe_router_topk_scaling_factor": 2.0}),
        ("qwen3-moe", {"moe_apply_probs_on_input": True}),
        ("llama3-centred", {"window_size": (3, 0)}),
        ("deepseek-v3", {"moe_router_group_topk": 1}),
        ("deepseek-v3", {"moe_router_score_function": "softmax"}),
    ],
)
def test_what_no_config_can_express_is_refused_by_name(case, flags, tmp_path):
    problem = refused(with_flags(case, tmp_path, **flags), tmp_path, "--base", base_of(case, tmp_path))
    assert problem["kind"] == "setting-ignored"
    assert next(iter(flags)) in problem["message"]


def test_an_unknown_setting_counts_only_if_it_is_on(tmp_path):
    run = with_flags("mixtral", tmp_path / "off", scale_by_depth=False, sandwich=None, skips=[0, 0])
    assert_megatrons_logits("mixtral", exported(run, tmp_path / "off"))
    run = with_flags("mixtral", tmp_path, scale_by_depth=0.5)
    assert refused(run, tmp_path)["kind"] == "setting-unknown"
    ckpt("export", run, tmp_path / "out", "--accept", "setting-unknown").expect(0)
    assert_megatrons_logits("mixtral", tmp_path / "out")


def test_convert_zero_keeps_the_names_of_a_model_that_it_cannot_describe(tmp_path):
    ckpt("convert-zero", with_flags("mixtral", tmp_path, no_rope_freq=2), tmp_path / "kept").expect(0)
    assert "output_layer.weight" in load_file(tmp_path / "kept/model.safetensors")
    assert not (tmp_path / "kept/config.json").exists()
    assert refused(tmp_path / "kept", tmp_path, "--base", base_of("mixtral", tmp_path))["kind"] == "setting-ignored"


def test_an_unknown_settings_value_is_not_carried_off(tmp_path):
    run = with_flags("mixtral", tmp_path, team_word="swordfish-7")
    result = ckpt("convert-zero", run, tmp_path / "one.safetensors").expect(0)
    assert b"swordfish" not in (tmp_path / "one.safetensors").read_bytes() + result.out.encode()


def test_set_outweighs_the_run_and_a_config_file_must_agree_with_it(tmp_path):
    out = exported(run_of("mixtral"), tmp_path / "set", "--set", "sliding_window=4096")
    assert config_in(out)["sliding_window"] == 4096
    config = base_of("mixtral", tmp_path, rope_theta=1e4) / "config.json"
    assert "rope_theta=500" in refused(run_of("mixtral"), tmp_path, "--config", config)["message"]


def test_runs_that_compute_differently_are_not_averaged(tmp_path):
    other = with_flags("mixtral", tmp_path, rotary_base=1000)
    result = ckpt("average", run_of("mixtral"), other, "--output", tmp_path / "mean.safetensors", "--json").expect(2)
    assert result.kinds("error") == ["configs-differ"]


@pytest.mark.parametrize(
    "flags",
    [
        {"rotary_base": "big"},
        {"window_size": "3"},
        {"moe_router_topk": -1},
        {"moe_router_topk": 2.5},
        {"moe_router_topk": 9},
        {"layernorm_epsilon": float("nan")},
        {"num_attention_heads": 0},
        {"num_attention_heads": 2.5},
        {"kv_channels": [8]},
    ],
)
def test_a_senseless_setting_is_a_clear_error(flags, tmp_path):
    problem = refused(with_flags("mixtral", tmp_path, **flags), tmp_path)
    assert problem["kind"] in ("bad-settings", "bad-config", "base-differs")


def test_yarn_without_its_numbers_needs_them_from_a_base(tmp_path):
    args = {key: each for key, each in args_of("gpt-oss").items() if not key.startswith(("yarn", "rotary_scaling"))}
    run = save_torch_dist(tmp_path / "run", weights_of("gpt-oss"), args)
    assert refused(run, tmp_path)["kind"] == "no-base"
    plain = base_of("gpt-oss", tmp_path / "plain", rope_scaling={"rope_type": "default"})
    assert "YaRN" in refused(run, tmp_path, "--base", plain)["message"]
    assert_megatrons_logits("gpt-oss", exported(run, tmp_path, "--base", base_of("gpt-oss", tmp_path)))


@pytest.mark.parametrize("settings", [{"vocab_size": 32}, {"tie_word_embeddings": True}])
def test_the_hint_mends_a_base_that_is_the_models(settings, tmp_path):
    flags = "--base", base_of("mixtral", tmp_path, **settings)
    hint = refused(run_of("mixtral"), tmp_path, *flags)["hint"]
    assert_megatrons_logits("mixtral", exported(run_of("mixtral"), tmp_path, *flags, *set_flags_in(hint)))


@pytest.mark.parametrize(("case", "part"), [("deepseek-v3-ranks", "shared_experts"), ("qwen2-moe", "gate_weight")])
def test_a_model_of_no_family_is_called_that(case, part, tmp_path):
    weights = {name: each for name, each in weights_of(case).items() if part not in name}
    problem = refused(save_torch_dist(tmp_path / "run", weights, args_of(case)), tmp_path)
    assert (problem["kind"], "shared_expert" in problem["message"]) == ("model-family", True)


def test_a_tokenizer_with_ids_beyond_the_runs_rows_is_refused(tmp_path):
    save_small_tokenizer(tmp_path / "tokenizer")
    (tmp_path / "tokenizer/added_tokens.json").write_text(json.dumps({"<tool>": 24}))
    assert refused(run_of("mixtral"), tmp_path, "--base", tmp_path / "tokenizer")["kind"] == "base-differs"


def test_the_routers_bias_is_not_rounded_in_one_file(tmp_path):
    ckpt("export", run_of("deepseek-v3"), tmp_path / "one.safetensors", "--dtype", "bf16").expect(0)
    wide = [name for name, each in load_file(tmp_path / "one.safetensors").items() if each.dtype == torch.float32]
    assert wide == [name for name in weights_of("deepseek-v3") if name.endswith("expert_bias")] != []


@pytest.mark.parametrize("name", ["one.ckpt", "one.pt", "one.safetensors"])
def test_a_secret_among_the_flags_stays_behind(name, tmp_path):
    ckpt("export", with_flags("mixtral", tmp_path, wandb_api_key="swordfish-7"), tmp_path / name).expect(0)
    assert b"swordfish" not in (tmp_path / name).read_bytes()
