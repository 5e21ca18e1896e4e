"""LoRA adapters as GGUF. scripts/check-gguf runs them under llama.cpp's --lora."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from support import corpus
from support.cli import ckpt
from support.gguf_models import ADAPTERS, export, read, save, save_adapter
from support.hints import AWKWARD, follows, pasted
from support.refusals import edit_json


def as_adapter(source="adapter", *flags, base="base"):
    return export(source, "adapter.gguf", "--format", "gguf-lora", "--base", base, *flags)


@pytest.mark.parametrize("name", ADAPTERS)
def test_base_plus_b_times_a_is_the_model_that_peft_merges(name):
    base, settings = ADAPTERS[name]
    adapted = save_adapter(save(base, "base"), "adapter", **settings)
    shutil.copytree("base", "merged")
    adapted.merge_and_unload().save_pretrained("merged")
    for each in ("base", "merged"):
        export(each, f"{each}.gguf").expect(0)
    as_adapter("adapter", "--strict").expect(0)
    (metadata, factors), before, after = read("adapter.gguf"), read("base.gguf")[1], read("merged.gguf")[1]
    assert [metadata[key] for key in ("general.type", "adapter.type", "adapter.lora.alpha")] == ["adapter", "lora", 0]
    for key, weight in before.items():
        update = 0
        if f"{key}.lora_a" in factors:
            a, b = (factors.pop(f"{key}.lora_{part}").data for part in "ab")
            update = a @ b.T if key == "token_embd.weight" else b @ a
        np.testing.assert_allclose(weight.data + update, after[key].data, rtol=0, atol=1e-6, err_msg=key)
    assert not factors


def test_from_a_zero_tag_and_compared_with_it():
    run = corpus.source("hf-lora-z3")
    shutil.copytree(corpus.source("hf-llama-z2"), "base", ignore=shutil.ignore_patterns("global_step*", "latest"))
    as_adapter(run, "--dtype", "fp32", base="base").expect(0)
    masters = corpus.expected("hf-lora-z3")
    (name,) = (each for each in masters if "0.self_attn.q_proj.lora_A" in each)
    assert np.array_equal(read("adapter.gguf")[1]["blk.0.attn_q.weight.lora_a"].data, masters[name])


def test_the_base_may_be_a_gguf_file_or_the_one_that_the_config_names():
    save_adapter(save("llama", "base"), "adapter")
    edit_json("adapter/adapter_config.json", base_model_name_or_path=str(Path("base").absolute()))
    export("base", "base.gguf").expect(0)
    as_adapter(base="base.gguf").expect(0)
    export("adapter", "named.gguf", "--format", "gguf-lora").expect(0)
    assert Path("named.gguf").read_bytes() == Path("adapter.gguf").read_bytes()
    ckpt("diff-state", "adapter", "adapter.gguf").expect(0)
    edit_json("adapter/adapter_config.json", lora_alpha=7)
    ckpt("diff-state", "adapter", "adapter.gguf").expect(1)


def test_a_saved_embedding_is_left_out_only_if_it_is_the_bases():
    adapted = save_adapter(save("qwen2", "base"), "adapter", target_modules=["embed_tokens"])
    adapted.save_pretrained("adapter", save_embedding_layers=True)
    as_adapter().expect(0)
    adapted.get_input_embeddings().base_layer.weight.data[300, 5] += 1
    adapted.save_pretrained("adapter", save_embedding_layers=True)
    assert as_adapter("adapter", "--force").expect(2).kinds("error") == ["peft-method"]


@follows
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("base", "settings", "word"),
    [
        ("llama", {"use_dora": True}, "magnitude"),
        ("llama", {"modules_to_save": ["norm"]}, "whole weights"),
        ("llama", {"trainable_token_indices": [3]}, "trainable_tokens"),
        ("llama-biases", {"lora_bias": True}, "bias"),
        ("smollm", {"target_modules": ["embed_tokens"]}, "tied"),
        ("mixtral", {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}, "experts"),
    ],
)
def test_what_gguf_cannot_hold_is_refused_and_the_merge_works(base, settings, word):
    save_adapter(save(base, "base"), AWKWARD, **settings)
    error = as_adapter(AWKWARD).expect(2).json["error"]
    assert (error["kind"], word in error["message"]) == ("peft-method", True)
    assert not Path("adapter.gguf").exists()
    pasted(error["hint"]).expect(0)
    assert read("adapter-merged.gguf")[0]["general.type"] == "model"


@pytest.mark.parametrize(
    ("settings", "kind"),
    [({"r": 8}, "bad-config"), ({"init_lora_weights": "pissa"}, "unmergeable"), ({"new_idea": 1}, "unmergeable")],
)
def test_a_config_that_does_not_settle_the_update(settings, kind):
    save_adapter(save("llama", "base"), "adapter")
    edit_json("adapter/adapter_config.json", **settings)
    assert as_adapter().expect(2).kinds("error") == [kind]


def test_another_base_or_none():
    save_adapter(save("llama", "base"), "adapter")
    save("llama", "other", num_key_value_heads=4)
    assert as_adapter(base="other").expect(2).kinds("error") == ["base-differs"]
    assert export("adapter", "adapter.gguf", "--format", "gguf-lora").expect(2).kinds("error") == ["no-base"]


@follows
def test_a_gguf_file_is_no_base_for_a_merge():
    save_adapter(save("llama", "base"), "adapter", use_dora=True)
    edit_json("adapter/adapter_config.json", base_model_name_or_path=str(Path("base").absolute()))
    export("base", "base.gguf").expect(0)
    pasted(as_adapter(base="base.gguf").expect(2).json["error"]["hint"]).expect(0)
    for source in ("adapter", "base"):
        assert export(source, "other.gguf", "--base", "base.gguf").expect(2).kinds("error") == ["unmapped"]
