import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import ckpt_cli
from support import corpus
from support.cli import ckpt
from support.small_models import names, saved

LLAMA = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}


def llama(kind=transformers.LlamaForCausalLM, **changes):
    return kind(transformers.LlamaConfig(**LLAMA | changes))


def folder_of(model, path):
    model.save_pretrained(path)
    return path


def assert_agrees(found, model, state):
    real = model.load_state_dict(state, strict=False)
    assert set(names(found["missing"])) == set(real.missing_keys)
    assert set(names(found["unexpected"])) == set(real.unexpected_keys)


@pytest.mark.parametrize("case", ["hf-gpt2-tied-z2", "hf-llama-z3", "hf-mixtral-z3", "hf-v4-llama-z3"])
def test_a_trainer_run_loads_into_its_config(case):
    config = sorted((corpus.CORPUS / case).rglob("config.json"))[-1]
    found = ckpt("load-mismatch", corpus.source(case), config, "--json").expect(0).json
    assert (found["loads_strictly"], found["coverage"]) == (True, 1)


def test_a_folder_leaves_out_its_tied_head(tmp_path):
    model = llama(tie_word_embeddings=True)
    folder, whole = folder_of(model, tmp_path / "hf"), saved(tmp_path / "whole.safetensors", model)
    for sides in ((whole, folder), (folder, folder / "config.json")):
        assert ckpt("load-mismatch", *sides, "--json").expect(0).kinds("causes") == ["tied"]
    ckpt("load-mismatch", folder, folder_of(llama(), tmp_path / "untied")).expect(1)


@pytest.mark.parametrize("form", ["", "config.json"])
def test_a_head_that_was_trained_apart_is_not_lost_in_a_tied_model(tmp_path, form):
    apart, tied = saved(tmp_path / "apart.pt", llama()), folder_of(llama(tie_word_embeddings=True), tmp_path / "hf")
    out = tmp_path / "out.safetensors"
    assert ckpt("load-mismatch", apart, tied / form, "--output", out, "--json").expect(2).kinds("error") == [
        "tie-differs"
    ]
    assert not out.exists()


@pytest.mark.parametrize("form", ["", "config.json"])
def test_only_the_prefix_that_from_pretrained_removes_is_harmless(tmp_path, form):
    model = llama(transformers.LlamaModel)
    folder = folder_of(model, tmp_path / "hf")
    for prefix, code in (("model", 0), ("transformer", 1)):
        state = {f"{prefix}.{name}": tensor for name, tensor in model.state_dict().items()}
        _, info = type(model).from_pretrained(None, config=model.config, state_dict=state, output_loading_info=True)
        assert bool(info["missing_keys"]) == bool(code)
        ckpt("load-mismatch", saved(tmp_path / f"{prefix}.pt", state), folder / form).expect(code)


@pytest.mark.parametrize("form", ["", "config.json"])
def test_a_base_model_under_a_new_head(tmp_path, form):
    base, model = llama(transformers.LlamaModel), llama(transformers.LlamaForSequenceClassification)
    sides = (folder_of(base, tmp_path / "base"), folder_of(model, tmp_path / "model") / form)
    result = ckpt("load-mismatch", *sides, "--json").expect(1)
    assert_agrees(result.json, model, base.state_dict())
    assert result.kinds("causes") == ["head", "base-prefix"]
    _, info = type(model).from_pretrained(sides[0], output_loading_info=True)
    assert {each["name"] for each in result.json["missing"] if not each["harmless"]} == set(info["missing_keys"])
    assert "from_pretrained" in ckpt("load-mismatch", *sides, "--min-coverage", 0.95).expect(0).out


def test_a_folder_output_loads_with_from_pretrained(tmp_path):
    old, new = llama(tie_word_embeddings=True), llama(vocab_size=40, tie_word_embeddings=True)
    sides = (saved(tmp_path / "old.pt", old), folder_of(new, tmp_path / "new"))
    ckpt("load-mismatch", *sides, "--resize", "--fill", "--output", tmp_path / "out").expect(0)
    loaded = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.equal(loaded.lm_head.weight, torch.cat([old.lm_head.weight, new.lm_head.weight[32:]]))


def test_a_head_that_shares_a_shape_with_the_old_one_is_still_a_new_head(tmp_path):
    config = transformers.DistilBertConfig(vocab_size=50, dim=8, hidden_dim=12, n_layers=2, n_heads=2)
    old = folder_of(transformers.DistilBertForMaskedLM(config), tmp_path / "old")
    new = folder_of(transformers.DistilBertForSequenceClassification(config), tmp_path / "new")
    result = ckpt("load-mismatch", old, new, "--auto-rename", "--json").expect(1)
    assert (result.kinds("causes"), result.json["applied_renames"]) == (["head"], [])


def test_adapters(tmp_path):
    import peft

    base = folder_of(llama(), tmp_path / "base")
    model = peft.get_peft_model(
        llama(), peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    )
    model.save_pretrained(tmp_path / "adapter")
    result = ckpt("load-mismatch", tmp_path / "adapter", base, "--auto-rename", "--json").expect(0)
    assert (result.kinds("causes"), result.json["suggested_renames"]) == ([], [])
    result = ckpt("load-mismatch", saved(tmp_path / "whole.pt", model), base, "--auto-rename", "--json").expect(1)
    assert (result.kinds("causes"), result.json["coverage"]) == (["adapter"], 1)
    report = ckpt_cli.load_into(model, tmp_path / "adapter", auto_rename=True, strict=False)
    assert (len(report.loaded), report.unexpected) == (8, [])


def test_remote_code_is_never_run(tmp_path):
    (tmp_path / "modeling_x.py").write_text(f"open(r'{tmp_path}/ran', 'w')")
    remote = {"auto_map": dict.fromkeys(["AutoConfig", "AutoModel", "AutoModelForCausalLM"], "modeling_x.X")}
    weights = corpus.source("hf-llama-z3")
    for config in ({"model_type": "x"}, {"model_type": "llama", "architectures": ["pipeline"]}):
        (tmp_path / "config.json").write_text(json.dumps(config | remote))
        assert ckpt("load-mismatch", weights, tmp_path, "--json").expect(2).kinds("error") == ["unknown-model"]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **LLAMA, **remote}))
    ckpt("load-mismatch", weights, tmp_path).expect(1)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_distilgpt2():
    import huggingface_hub

    try:
        config, weights = (
            huggingface_hub.hf_hub_download("distilbert/distilgpt2", name)
            for name in ("config.json", "model.safetensors")
        )
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip("the hub cannot be reached")
    result = ckpt("load-mismatch", weights, config, "--json").expect(0)
    assert (set(result.kinds("causes")), result.json["coverage"]) == ({"tied", "stale-buffer"}, 1)
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config.from_json_file(config))
    state = load_file(weights)
    assert_agrees(result.json, model, {name: tensor.to("meta") for name, tensor in state.items()})
    ckpt_cli.load_into(model, weights, strict=True)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert all(torch.equal(each, state[name]) for name, each in model.named_parameters())
