"""torchtitan's mixtures of experts, and the configs that its files cast doubt on."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import ckpt_cli
from ckpt_cli.core.models.assignments import assigned, parse_assignments
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.families.torchtitan import TORCHTITAN
from support import corpus
from support.cli import ckpt
from support.flat_names import EXACT, base_of, config_of, exported, logit_error, set_flags_in
from support.hints import flag_in
from support.trainers import CASES, assert_exact, refusal, run_of, truth

MIXTURES = ["torchtitan-qwen3-moe", "torchtitan-deepseek", "torchtitan0.4-qwen3-moe", "torchtitan0.4-deepseek"]
LLAMA3 = config_of("meta-llama")["rope_scaling"]
YARN = config_of("torchtitan0.4-deepseek")["rope_scaling"]
FLAVOURS = {
    f"{file.stem} {name}": config
    for file in sorted((CASES / "torchtitan-flavours").iterdir())
    for name, config in json.loads(file.read_text()).items()
}


def tolerance(case):
    """0.2's latent norms have the epsilon 1e-5, and its last norm has torch's. transformers can express neither."""
    return 5e-5 if case == "torchtitan-deepseek" else EXACT


def one_file(tensors, folder):
    save_file(tensors, folder / "weights.safetensors")
    return folder / "weights.safetensors"


@pytest.mark.parametrize("case", MIXTURES)
def test_a_save_of_expert_tensor_and_pipeline_parallel_ranks_gives_torchtitans_logits(case, tmp_path):
    assert_exact(run_of(case), truth(case), tmp_path)
    out = exported(run_of(case), base_of(case, tmp_path))
    assert logit_error(case, out) < tolerance(case)
    ckpt("diff-state", run_of(case), out).expect(0)


@pytest.mark.parametrize("case", MIXTURES)
def test_a_mixture_loads_into_a_live_model_and_maps_back(case):
    config = AutoConfig.from_pretrained(CASES / case / "base")
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, experts_implementation="eager")
    ckpt_cli.load_into(model, run_of(case))
    assert logit_error(case, model) < tolerance(case)

    saved = ckpt_cli.open_checkpoint(run_of(case))
    config = ModelConfig(saved.location, config_of(case))
    back = TORCHTITAN.from_transformers(TORCHTITAN.to_transformers(saved, config), config, saved)
    found = {name: torch.tensor(back.read(name)) for name in back.tensors}
    corpus.assert_same_bits(found, {name: each for name, each in truth(case).items() if each.any()})


def test_the_routers_bias_stays_in_fp32(tmp_path):
    case = "torchtitan0.4-deepseek"
    out = exported(run_of(case), base_of(case, tmp_path), "--dtype", "bf16")
    bias = load_file(out / "model.safetensors")["model.layers.1.mlp.gate.e_score_correction_bias"]
    assert torch.equal(bias, truth(case)["layers.1.feed_forward.expert_bias_E"])


def test_a_config_that_rotates_halves_is_mended(tmp_path):
    case = "torchtitan0.4-deepseek"
    assert logit_error(case, exported(run_of(case), base_of(case, tmp_path, rope_interleave=False))) < EXACT


@pytest.mark.parametrize(
    ("case", "settings", "kind", "words"),
    [
        ("torchtitan-qwen3-moe", {"num_experts": 4}, "base-differs", "mlp.gate.weight"),
        ("torchtitan0.4-qwen3-moe", {"moe_intermediate_size": 12}, "base-differs", "w13"),
        ("torchtitan-deepseek", {"first_k_dense_replace": 0}, "base-differs", "no place"),
        ("torchtitan-deepseek", {"scoring_func": "softmax"}, "setting-ignored", "sigmoid"),
        ("torchtitan-deepseek", {"model_type": "deepseek_v2"}, "model-family", "deepseek_v2"),
        ("torchtitan-qwen3-moe", {"model_type": "mixtral"}, "model-family", "mixtral"),
        ("torchtitan0.4-deepseek", {"rope_scaling": None}, "base-differs", "YaRN"),
        ("torchtitan0.4-deepseek", {"rope_scaling": YARN | {"mscale": 1}}, "base-differs", "YaRN"),
        ("torchtitan-llama", {"rope_scaling": {"rope_type": "llama3"}}, "bad-config", "factor"),
        ("torchtitan-llama", {"rope_theta": "many"}, "bad-config", "rope_theta"),
        ("torchtitan0.1-llama", {"num_attention_heads": 2, "num_key_value_heads": 1}, "base-differs", "freqs_cis"),
    ],
)
def test_another_models_config_is_refused(case, settings, kind, words, tmp_path):
    problem = refusal(run_of(case), tmp_path, "--base", base_of(case, tmp_path, **settings), out="out")
    assert problem["kind"] == kind
    assert words in problem["message"]


def test_a_bias_that_qwen3_has_no_place_for_is_refused(tmp_path):
    case = "torchtitan-qwen3-moe"
    file = one_file(truth(case) | {"layers.1.moe.expert_bias": torch.linspace(-0.1, 0.1, 8)}, tmp_path)
    problem = refusal(file, tmp_path, "--base", base_of(case, tmp_path), out="out")
    assert (problem["kind"], problem["tensors"]) == ("setting-ignored", [{"name": "layers.1.moe.expert_bias"}])


def test_prediction_layers_are_left_out_only_when_asked(tmp_path):
    case = "torchtitan0.4-deepseek"
    file = one_file(truth(case) | {"mtp_layers.0.eh_proj.weight": torch.rand(16, 32)}, tmp_path)
    hint = refusal(file, tmp_path, "--base", base := base_of(case, tmp_path), out="out")["hint"]
    assert logit_error(case, exported(file, base, *flag_in(hint, "--exclude"))) < EXACT


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("torchtitan0.2-scaled", {"rope_scaling": None}),
        ("torchtitan0.2-scaled", {"rope_scaling": LLAMA3 | {"factor": 32.0}}),
        ("torchtitan0.2-scaled", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        (
            "torchtitan0.2-scaled",
            {"rope_scaling": None, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
        ),
        ("torchtitan-qwen3-moe", {"norm_topk_prob": False}),
        ("torchtitan-deepseek", {"rope_scaling": YARN}),
    ],
)
def test_a_doubtful_config_is_refused_and_the_hint_mends_it(case, settings, tmp_path):
    run, base = run_of(case), base_of(case, tmp_path, **settings)
    problem = refusal(run, tmp_path, "--base", base, out="out")
    assert problem["kind"] == "base-differs"
    assert logit_error(case, exported(run, base, *set_flags_in(problem["hint"]))) < tolerance(case)

    ckpt("export", run, tmp_path / "wrong", "--base", base, "--accept", "base-differs").expect(0)
    assert logit_error(case, tmp_path / "wrong") > 10 * tolerance(case)
    ckpt("diff-state", run, tmp_path / "wrong").expect(0)
    assert ckpt("load-mismatch", run, base, "--json").expect(2).json["error"]["problems"][0]["kind"] == "base-differs"


def test_a_config_with_the_stock_scaling_needs_no_flag(tmp_path):
    case = "torchtitan0.2-scaled"
    assert logit_error(case, exported(run_of(case), base_of(case, tmp_path))) < EXACT


@pytest.mark.parametrize("settings", [{}, {"rope_scaling": LLAMA3}, {"rope_theta": 1e4}])
def test_the_table_that_0_1_saves_settles_the_rope(settings, tmp_path):
    case = "torchtitan0.1-llama"
    assert logit_error(case, exported(run_of(case), base_of(case, tmp_path, **settings))) < EXACT


def test_a_table_that_is_not_understood_is_refused(tmp_path):
    case = "torchtitan0.1-llama"
    ckpt("convert-zero", run_of(case), tmp_path / "own.pt").expect(0)
    weights = torch.load(tmp_path / "own.pt")
    torch.save(weights | {"freqs_cis": weights["freqs_cis"][::2].clone()}, tmp_path / "own.pt")
    assert (
        "freqs_cis" in refusal(tmp_path / "own.pt", tmp_path, "--base", base_of(case, tmp_path), out="out")["message"]
    )


def doubts_of(flavour, config):
    """The stock models are too large to save, so a small one of the same release stands for the save."""
    widths = {"intermediate_size": 8, "moe_intermediate_size": 8, "num_key_value_heads": 1}
    saved = ckpt_cli.open_checkpoint(run_of("torchtitan0.4-llama" if flavour.startswith("0.4") else "torchtitan-llama"))
    _, decoder = TORCHTITAN.family_for(ModelConfig(saved.location, widths | config))
    return TORCHTITAN.doubts(saved, decoder)


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_each_stock_model_is_known_with_the_settings_that_torchtitan_gives_it(flavour):
    stock = {key: each for key, each in FLAVOURS[flavour].items() if key != "scoring_func"}
    inexpressible = ["setting-ignored"] if FLAVOURS[flavour].get("scoring_func") == "softmax" else []
    assert [each.kind for each in doubts_of(flavour, stock)] == inexpressible

    keys = ("rope_theta", "rms_norm_eps", "num_experts_per_tok", "n_group", "topk_group", "routed_scaling_factor")
    wrong = [{key: 2 * stock[key]} for key in keys if key in stock]
    wrong.append({"rope_scaling": (stock.get("rope_scaling") or YARN) | {"factor": 4.0}})
    for settings in wrong:
        (problem,) = [each for each in doubts_of(flavour, stock | settings) if each.kind == "base-differs"]
        mended = assigned(stock | settings, parse_assignments(set_flags_in(problem.hint)[1::2]))
        assert [each.kind for each in doubts_of(flavour, mended)] == inexpressible
