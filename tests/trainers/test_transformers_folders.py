"""Folders for transformers, from trainers with names of their own. The judge is the trainer's own forward pass."""

import json
import shutil

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from support.cli import ckpt
from support.trainers import CASES, assert_same_logits, refusal, run_of

MAPPED = ["megatron-dist-llama", "megatron-ranks-mistral", "megatron-ranks-qwen2", "megatron-dist-qwen3"]
MAPPED += ["mcore0.19-dist-llama"]
MAPPED += ["torchtitan-llama", "torchtitan-qwen3", "torchtitan0.4-llama", "torchtitan0.4-qwen3"]


def base_with(case, folder, **settings):
    base = shutil.copytree(CASES / case / "base", folder / "base")
    (base / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | settings))
    return base


@pytest.mark.parametrize("case", MAPPED)
def test_the_folder_gives_the_trainers_logits(case, tmp_path):
    ckpt("convert-zero", run_of(case), tmp_path / "out", "--base", CASES / case / "base", "--strict").expect(0)
    assert_same_logits(case, tmp_path / "out")
    ckpt("diff-state", run_of(case), tmp_path / "out").expect(0)


def test_diff_state_sees_a_change_across_names_and_says_when_it_cannot_map_them(tmp_path):
    run, out = run_of("torchtitan-llama"), tmp_path / "out"
    ckpt("convert-zero", run, out, "--base", CASES / "torchtitan-llama/base").expect(0)
    report = ckpt("diff-state", out, run / "step-1", "--json").expect(1).json
    assert not report["only_in_a"] + report["only_in_b"]
    assert "is not the config of this Megatron model" in " ".join(
        ckpt("diff-state", run_of(MAPPED[0]), out).err.split()
    )
    assert "With a config.json" in " ".join(ckpt("diff-state", run, run_of(MAPPED[0])).expect(1).err.split())


@pytest.mark.parametrize("case", ["megatron-dist-llama", "torchtitan-llama"])
def test_load_mismatch_maps_the_names_too(case, tmp_path):
    base = base_with(case, tmp_path)
    ckpt("load-mismatch", run_of(case), base / "config.json", "--output", base / "model.safetensors").expect(0)
    assert_same_logits(case, base)


def test_without_a_config_or_settings_it_says_that_the_names_stay(tmp_path):
    report = ckpt("convert-zero", run_of("torchtitan-llama"), tmp_path / "out", "--json").expect(0).json
    assert "keep torchtitan's own names" in " ".join(report["notes"])


@pytest.mark.parametrize("case", ["megatron-dist-llama", "torchtitan-llama"])
def test_a_bases_own_weights_never_reach_the_output(case, tmp_path):
    base = base_with(case, tmp_path)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base)).save_pretrained(base)
    ckpt("convert-zero", run_of(case), tmp_path / "out", "--base", base, "--strict").expect(0)
    assert_same_logits(case, tmp_path / "out")
    (base / "config.json").unlink()
    refusal(run_of(case), tmp_path, "--base", base)


def test_a_tied_run_fills_an_untied_config(tmp_path):
    case = "megatron-dist-qwen3"
    base = base_with(case, tmp_path, tie_word_embeddings=False)
    ckpt("convert-zero", run_of(case), tmp_path / "out", "--base", base, "--strict").expect(0)
    assert_same_logits(case, tmp_path / "out")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}, "num_attention_heads is 4"),
        ({"num_hidden_layers": 1}, "no place for model.layers.1"),
        ({"num_hidden_layers": 3}, "it needs model.layers.2"),
        ({"vocab_size": 25}, "model.embed_tokens.weight"),
        ({"tie_word_embeddings": True}, "the two differ"),
        ({"model_type": "qwen2", "architectures": None}, "bias"),
    ],
)
def test_another_models_config_is_refused(settings, words, tmp_path):
    base = base_with("megatron-dist-llama", tmp_path, **settings)
    problem = refusal(run_of("megatron-dist-llama"), tmp_path, "--base", base, out="out")
    assert problem["kind"] == "base-differs"
    assert words in problem["message"]


def test_cutting_more_than_padding_is_refused(tmp_path):
    base = base_with("megatron-dist-llama", tmp_path, vocab_size=16)
    result = ckpt("convert-zero", run_of("megatron-dist-llama"), tmp_path / "out", "--base", base, "--json")
    assert result.expect(2).kinds("error") == ["base-differs"]


@pytest.mark.parametrize(("case", "family"), [("megatron-dist-llama", "gemma"), ("torchtitan-llama", "mistral")])
def test_other_families_are_refused_by_name(case, family, tmp_path):
    problem = refusal(run_of(case), tmp_path, "--base", base_with(case, tmp_path, model_type=family), out="out")
    assert problem["kind"] == "model-family"
    assert f"'{family}'" in problem["message"]
