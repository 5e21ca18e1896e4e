"""A folder loads as the trained model, with a config that was mended if need be, or it is refused."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import corpus, trainers
from support.cli import ckpt
from support.hints import follows, pasted
from support.lora_models import adapted, llama, logits_of, saved
from support.refusals import SITUATIONS, Job, a_model, edit_weights


def assert_loads_as(folder, model):
    found, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    torch.testing.assert_close(logits_of(found), logits_of(model), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("stale", "words"), [({"vocab_size": 20}, "24 tokens"), ({"tie_word_embeddings": True}, "unties")], ids=str
)
def test_a_stale_config_that_the_weights_settle_is_mended(stale, words):
    assert a_model(**stale).run("--strict").expect(0).says(words)
    assert_loads_as("out", llama())


@pytest.mark.parametrize("stale", [{"vocab_size": 48}, {"num_hidden_layers": 3}, {"hidden_size": 32}], ids=str)
def test_any_other_stale_config_is_refused(stale):
    assert a_model(**stale).run().expect(2).kinds("error") == ["config-misfit"]


@pytest.mark.parametrize(("head", "code"), [("v_head.summary.weight", 0), ("score.weight", 2), ("tower.weight", 2)])
def test_only_a_value_head_may_go_unloaded(head, code):
    job = a_model()
    edit_weights("run/model.safetensors", lambda state: state | {head: torch.ones(1, 16)})
    job.run().expect(code)
    assert Path("out").exists() == (code == 0)


def test_a_lora_run_is_a_file_with_a_note_but_no_folder():
    run = trainers.run_of("verl-lora")
    error = Job(run, "out").run().expect(2).json["error"]
    assert (error["kind"], "--merge-lora" in error["hint"]) == ("config-misfit", True)
    for source in (run, corpus.source("hf-lora-z3")):
        Job(source).run("--strict", "--force").expect(0)
        ckpt("inspect", source, "--strict").expect(0)


@follows
def test_a_base_that_names_the_frozen_part_otherwise():
    source, whole = corpus.source("z2-bf16-w2-exclude-frozen"), corpus.expected("z2-bf16-w3-frozen")
    save_file({name.replace("embed.", "wte."): each for name, each in whole.items()}, "base.safetensors")
    error = Job(source).run("--base", "base.safetensors").expect(2).json["error"]
    assert "one of embed, extras as MODULE" in error["hint"].replace(" and ", ", ")
    pasted(error["hint"].replace("MODULE", "embed")).expect(0)
    Job(source).run("--base", "renamed.safetensors", "--strict").expect(0)
    assert load_file("out.safetensors").keys() == whole.keys()


def test_the_model_that_an_adapter_names_is_compared_only_while_it_is_there():
    job = SITUATIONS["base-differs"]()
    shutil.copytree("base", "same")
    Job(job.source, "copy", {**job.options, "base": "same"}).run("--strict").expect(0)
    shutil.rmtree("base")
    job.run("--strict").expect(0)


def test_an_update_that_was_fused_already_is_not_added_twice():
    model = adapted(saved(llama(), Path("base").absolute()))
    wanted = logits_of(model)
    model.merge_adapter()
    Path("fused").mkdir()
    save_file(model.state_dict(), "fused/model.safetensors")
    model.peft_config["default"].save_pretrained("fused")
    assert Job("fused", "out").run("--merge-lora").expect(2).kinds("error") == ["base-differs"]
    assert Job("fused", "out").run("--merge-lora", "--base", "base").expect(2).kinds("error") == ["base-differs"]
    Job("fused", "out").run("--merge-lora", "--base", "base", "--accept", "base-differs").expect(0)
    found = logits_of(transformers.AutoModelForCausalLM.from_pretrained("out"))
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("flag", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_any_dtype_that_is_asked_for_settles_a_rounded_update(flag, dtype):
    SITUATIONS["update-rounded"]().run("--dtype", flag, "--strict").expect(0)
    assert transformers.AutoModelForCausalLM.from_pretrained("out").dtype == dtype


@pytest.mark.parametrize(("beside", "code"), [("v_head.summary.weight", 0), ("projector.weight", 2)])
def test_weights_that_were_trained_beside_a_peft_model(beside, code):
    model = adapted(saved(llama(), Path("base").absolute()))
    state = {f"policy.{name}": each for name, each in model.state_dict().items() if "lora_" in name}
    Path("run").mkdir()
    save_file(state | {beside: torch.ones(2, 2)}, "run/model.safetensors")
    model.peft_config["default"].save_pretrained("run")
    result = ckpt("export", "run", "out", "--json").expect(code)
    if code:
        assert result.kinds("error") == ["merge-doubt"]
        ckpt("export", "run", "out", "--exclude", beside, "--strict").expect(0)
    found = logits_of(transformers.AutoModelForCausalLM.from_pretrained("out"))
    torch.testing.assert_close(found, logits_of(model), atol=1e-5, rtol=1e-5)
