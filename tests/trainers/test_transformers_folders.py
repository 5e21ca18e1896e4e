"""Folders for transformers, from trainers with names of their own. The judge is the trainer's own forward pass."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from support.cli import ckpt
from support.trainers import CASES, refusal, run_of

MAPPED = ["megatron-dist-llama", "megatron-ranks-mistral", "megatron-ranks-qwen2", "megatron-dist-qwen3"]


def base_with(case, folder, **settings):
    base = shutil.copytree(CASES / case / "base", folder / "base")
    (base / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | settings))
    return base


def assert_same_logits(case, folder):
    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    wanted = load_file(CASES / case / "logits.safetensors")
    torch.testing.assert_close(model(wanted["tokens"]).logits, wanted["logits"], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("case", MAPPED)
def test_the_folder_gives_the_trainers_logits(case, tmp_path):
    ckpt("convert-zero", run_of(case), tmp_path / "out", "--base", CASES / case / "base", "--strict").expect(0)
    assert_same_logits(case, tmp_path / "out")


def test_a_tied_run_fills_an_untied_config(tmp_path):
    case = "megatron-dist-qwen3"
    base = base_with(case, tmp_path, tie_word_embeddings=False)
    ckpt("convert-zero", run_of(case), tmp_path / "out", "--base", base, "--strict").expect(0)
    assert_same_logits(case, tmp_path / "out")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}, "num_attention_heads is 4"),
        ({"rope_theta": 10_000}, "rotary_base is 500"),
        ({"rms_norm_eps": 1e-6}, "norm_epsilon"),
        ({"hidden_act": "gelu"}, "SwiGLU"),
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


def test_cutting_more_than_padding_is_a_warning(tmp_path):
    base = base_with("megatron-dist-llama", tmp_path, vocab_size=16)
    result = ckpt("convert-zero", run_of("megatron-dist-llama"), tmp_path / "out", "--base", base, "--json")
    assert result.expect(0).kinds("warnings") == ["base-differs"]


@pytest.mark.parametrize(("case", "family"), [("megatron-dist-llama", "gemma")])
def test_other_families_are_refused_by_name(case, family, tmp_path):
    problem = refusal(run_of(case), tmp_path, "--base", base_with(case, tmp_path, model_type=family), out="out")
    assert problem["kind"] == "model-family"
    assert f"'{family}'" in problem["message"]
