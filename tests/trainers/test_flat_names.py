"""The names of torchtitan, torchtune, Meta and Mistral are told from the tensors, whatever holds them."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformers import AutoConfig, AutoModelForCausalLM

from support.cli import ckpt
from support.flat_names import EXACT, base_of, exported, logit_error, set_flags_in
from support.hints import AWKWARD, follows, pasted
from support.trainers import converted, copy_of, refusal, run_of

OTHERS = ["torchtune-llama", "torchtune-mistral", "torchtune-qwen2", "meta-llama", "meta-mistral"]
ONE_OF_EACH = ["torchtitan-llama", "torchtitan0.4-deepseek", "torchtune-llama", "meta-mistral"]


def weights_of(case, folder):
    return converted(run_of(case), folder)[0]


def fresh_model(case, folder):
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base_of(case, folder))).save_pretrained(
        folder / "model"
    )
    return folder / "model"


def with_params(case, folder, **params):
    run = copy_of(case, folder)
    (run / "params.json").write_text(json.dumps(json.loads((run / "params.json").read_text()) | params))
    return run


@pytest.mark.parametrize("case", OTHERS)
def test_a_folder_gives_the_programs_own_logits(case, tmp_path):
    out = exported(run_of(case), base_of(case, tmp_path))
    assert logit_error(case, out) < EXACT
    ckpt("diff-state", run_of(case), out).expect(0)


@pytest.mark.parametrize(
    "case", ["torchtitan-llama", "torchtitan0.1-llama", "torchtitan0.4-qwen3-moe", "torchtune-llama"]
)
def test_a_file_from_dcp_to_torch(case, tmp_path):
    dcp_to_torch_save(max(run_of(case).iterdir()), tmp_path / "checkpoint.pt")
    assert logit_error(case, exported(tmp_path / "checkpoint.pt", base_of(case, tmp_path))) < EXACT


@pytest.mark.parametrize("name", ["own.safetensors", "own.pt", "own"])
@pytest.mark.parametrize("case", ONE_OF_EACH)
def test_an_output_that_kept_the_names_is_mapped_later(case, name, tmp_path):
    ckpt("convert-zero", run_of(case), tmp_path / name).expect(0)
    assert logit_error(case, exported(tmp_path / name, base_of(case, tmp_path))) < EXACT


@pytest.mark.parametrize("case", ONE_OF_EACH)
def test_an_average_is_mapped_at_once_or_later(case, tmp_path):
    weights, base = weights_of(case, tmp_path), base_of(case, tmp_path)
    sides = [tmp_path / "up.safetensors", tmp_path / "down.safetensors"]
    with safe_open(tmp_path / "out.safetensors", "pt") as file:
        metadata = {key: each for key, each in file.metadata().items() if key != "ckpt_crc32"}
    for side, factor in zip(sides, (1.5, 0.5), strict=True):
        save_file({name: factor * each for name, each in weights.items()}, side, metadata)
    ckpt("average", *sides, "--output", tmp_path / "mean.safetensors").expect(0)
    assert logit_error(case, exported(tmp_path / "mean.safetensors", base)) < EXACT
    ckpt("average", *sides, "--output", tmp_path / "mean", "--base", base).expect(0)
    assert logit_error(case, tmp_path / "mean") < EXACT


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "model.", "policy.net."])
def test_a_prefix_does_not_hide_the_names(prefix, tmp_path):
    case = "torchtitan-llama"
    torch.save({prefix + name: each for name, each in weights_of(case, tmp_path).items()}, tmp_path / "own.pt")
    assert logit_error(case, exported(tmp_path / "own.pt", base_of(case, tmp_path))) < EXACT


def test_of_two_models_in_a_file_none_is_taken_unasked(tmp_path):
    case, file = "torchtune-llama", tmp_path / "both.safetensors"
    weights, base = weights_of(case, tmp_path), base_of(case, tmp_path)
    scaled = {"actor.": 2, "critic.": 1}
    save_file(
        {prefix + name: factor * each for prefix, factor in scaled.items() for name, each in weights.items()}, file
    )
    assert "critic." in refusal(file, tmp_path, "--base", base, out="out")["message"]
    assert logit_error(case, exported(file, base, "--include", "critic.*")) < EXACT


def test_a_model_beside_its_own_code_keeps_its_names(tmp_path):
    weights = weights_of("torchtitan-llama", tmp_path)
    own = base_of("torchtitan-llama", tmp_path, model_type="own", auto_map={"AutoModelForCausalLM": "own.Own"})
    (own / "own.py").write_text("class Own: ...\n")
    save_file(weights, own / "model.safetensors")
    ckpt("export", own, tmp_path / "out").expect(0)
    assert load_file(tmp_path / "out/model.safetensors").keys() == weights.keys()


@pytest.mark.parametrize("case", ONE_OF_EACH)
def test_load_mismatch_writes_what_an_export_would(case, tmp_path):
    model = fresh_model(case, tmp_path)
    report = ckpt("load-mismatch", run_of(case), model, "--output", tmp_path / "out", "--json").expect(0).json
    assert not report["suggested_renames"]
    assert logit_error(case, tmp_path / "out") < EXACT


@pytest.mark.parametrize("case", ["torchtitan-llama", "torchtune-llama", "meta-llama"])
def test_no_command_suggests_renames_between_the_two_orders_of_rows(case, tmp_path):
    own, theirs, bare = run_of(case), tmp_path / "alone/theirs.pt", tmp_path / "alone/bare.pt"
    weights = load_file(exported(own, base_of(case, tmp_path)) / "model.safetensors")
    theirs.parent.mkdir()
    torch.save(weights, theirs)
    torch.save({name.removeprefix("model."): each for name, each in weights.items()}, bare)
    file = tmp_path / "alone/own.safetensors"
    ckpt("convert-zero", own, file).expect(0)
    for one, other in ((file, theirs), (theirs, file), (file, bare)):
        assert "--rename" not in ckpt("load-mismatch", one, other).expect(1).out
        ckpt("load-mismatch", one, other, "--auto-rename", "--output", tmp_path / "loaded.pt").expect(1)
        assert "--rename" not in ckpt("diff-state", one, other).expect(1).out
        assert "--rename" not in ckpt("average", one, other, "--output", tmp_path / "mean.pt").expect(2).err
    assert not (tmp_path / "loaded.pt").exists()


@pytest.mark.parametrize("flags", [(), ("--merge-lora",)])
def test_torchtunes_own_lora_factors_are_not_dropped(flags, tmp_path):
    case, file = "torchtune-llama", tmp_path / "tuned.safetensors"
    factors = {
        "layers.0.attn.q_proj.lora_a.weight": torch.rand(2, 24),
        "layers.0.attn.q_proj.lora_b.weight": torch.rand(24, 2),
    }
    save_file(weights_of(case, tmp_path) | factors, file)
    problem = refusal(file, tmp_path, "--base", base_of(case, tmp_path), *flags, out="out")
    assert "--rename" not in (problem["hint"] or "")


@pytest.mark.parametrize(("case", "family"), [("torchtune-llama", "gemma"), ("meta-mistral", "mixtral")])
def test_a_family_that_was_not_judged_is_refused(case, family, tmp_path):
    base = base_of(case, tmp_path, model_type=family)
    assert refusal(run_of(case), tmp_path, "--base", base, out="out")["kind"] == "model-family"


@pytest.mark.parametrize("is_copied", [False, True])
@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("meta-llama", {"rope_theta": 1e4}),
        ("meta-llama", {"rms_norm_eps": 1e-2}),
        ("meta-mistral", {"sliding_window": None}),
        ("meta-mistral", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    ],
)
def test_params_json_mends_the_config(case, settings, is_copied, tmp_path):
    source = run_of(case)
    if is_copied:
        ckpt("convert-zero", source, source := tmp_path / "own.safetensors").expect(0)
    assert logit_error(case, exported(source, base_of(case, tmp_path, **settings))) < EXACT


@follows
def test_scaling_that_params_json_asks_for_is_not_left_out(tmp_path):
    case = "meta-llama"
    base = base_of(case, tmp_path, rope_scaling=None)
    hint = refusal(run_of(case), tmp_path, "--base", base, out="out")["hint"]
    assert logit_error(case, exported(run_of(case), base, *set_flags_in(hint))) < EXACT


@pytest.mark.parametrize(
    ("case", "params", "kind"),
    [
        ("meta-llama", {"n_heads": 2, "n_kv_heads": 1}, "base-differs"),
        ("meta-llama", {"sliding_window": 4}, "setting-ignored"),
        ("meta-llama", {"rope_theta": "large"}, "setting-unknown"),
        ("meta-mistral", {"sliding_window": [4, None]}, "setting-unknown"),
        ("meta-mistral", {"yarn": {"factor": 4}}, "setting-unknown"),
    ],
)
def test_what_params_json_contradicts_is_refused(case, params, kind, tmp_path):
    run = with_params(case, tmp_path, **params)
    assert refusal(run, tmp_path, "--base", base_of(case, tmp_path), out="out")["kind"] == kind


def test_params_json_does_not_speak_for_another_file_beside_it(tmp_path):
    case, run = "torchtitan0.2-scaled", with_params("meta-llama", tmp_path, use_scaled_rope=False)
    ckpt("convert-zero", run_of(case), run / "tuned.pt").expect(0)
    assert logit_error(case, exported(run / "tuned.pt", base_of(case, tmp_path))) < EXACT


def test_one_of_metas_tensor_parallel_files_is_no_model(tmp_path):
    run = copy_of("meta-llama", tmp_path)
    whole = torch.load(run / "consolidated.00.pth")
    for rank in range(2):
        dims = {name: int(name.endswith(("wo.weight", "w2.weight"))) for name in whole if "norm" not in name}
        parts = {name: whole[name].chunk(2, dim)[rank].clone() for name, dim in dims.items()}
        torch.save(whole | parts, run / f"consolidated.0{rank}.pth")
    for source in (run, run / "consolidated.00.pth"):
        refusal(source, tmp_path, "--base", base_of("meta-llama", tmp_path), out="out")


def test_models_whose_params_json_differ_are_not_averaged(tmp_path):
    other = with_params("meta-llama", tmp_path, rope_theta=1e4)
    result = ckpt("average", run_of("meta-llama"), other, "--output", tmp_path / "mean.pt", "--json").expect(2)
    (problem,) = result.json["error"]["problems"]
    assert (problem["kind"], "rope_theta" in problem["message"]) == ("configs-differ", True)


def test_peft_around_a_trainers_model_is_merged_and_then_mapped(tmp_path):
    case, file = "torchtitan-llama", tmp_path / "tuned/model.safetensors"
    weights, base, module = weights_of(case, tmp_path), base_of(case, tmp_path), "layers.0.attention.wq"
    down, up = torch.rand(2, 16), torch.rand(16, 2)
    weights[f"{module}.base_layer.weight"] = weights.pop(f"{module}.weight") - up @ down
    weights |= {f"{module}.lora_A.default.weight": down, f"{module}.lora_B.default.weight": up}
    file.parent.mkdir()
    adapter = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": [module]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
    merge = "--merge-lora", "--adapter-config", tmp_path / "adapter_config.json"
    save_file({f"base_model.model.{name}": each for name, each in weights.items()}, file)
    said = ckpt("export", file, tmp_path / "out", *merge, "--config", base / "config.json").expect(2).err
    assert "--rename" not in said
    ckpt("export", file, tmp_path / "merged.safetensors", *merge).expect(0)
    assert logit_error(case, exported(tmp_path / "merged.safetensors", base)) < EXACT


@follows
def test_load_mismatch_says_that_renames_are_not_enough(tmp_path):
    case, folder = "torchtitan-llama", tmp_path / AWKWARD
    run = copy_of(case, folder)
    model = exported(run / "step-1", base_of(case, folder))
    report = ckpt("load-mismatch", run, model, "--rename", "^layers=model.layers", "--json").expect(1).json
    (warning,) = report["warnings"]
    pasted(warning["hint"], OUT=tmp_path / "out").expect(0)
    assert logit_error(case, tmp_path / "out") < EXACT
