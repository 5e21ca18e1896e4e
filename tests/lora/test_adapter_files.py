"""`--format peft` beside PEFT's own `save_pretrained`."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import corpus
from support.cli import ckpt
from support.lora_models import adapted, built, llama, logits_of, randomized, save_adapter, saved

WEIGHTS = "adapter_model.safetensors"


def exported(source, out, *flags):
    return ckpt("convert-zero", source, out, "--format", "peft", "--json", *flags)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"tokens": 27},
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"tokens": 27, "target_modules": ["embed_tokens", "lm_head"]},
        {"tokens": 27, "trainable_token_indices": [24, 26]},
        {"tokens": 27, "modules_to_save": ["embed_tokens", "lm_head"]},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_embeddings_are_kept_where_peft_keeps_them(settings, is_tied, tmp_path):
    base = saved(llama(tie_word_embeddings=is_tied), tmp_path / "base")
    model = adapted(base, **settings)
    save_adapter(model, tmp_path / "peft")
    torch.save(model.state_dict(), tmp_path / "state.pt")
    exported(tmp_path / "state.pt", tmp_path / "out", "--adapter-config", tmp_path / "peft", "--strict").expect(0)
    ours, theirs = (load_file(tmp_path / each / WEIGHTS) for each in ("out", "peft"))
    # PEFT writes a trained copy a second time, under a name that it does not load.
    corpus.assert_same_bits(ours, {name: each for name, each in theirs.items() if "modules_to_save" not in name})
    base.resize_token_embeddings(settings.get("tokens"), mean_resizing=False)
    assert torch.equal(logits_of(peft.PeftModel.from_pretrained(base, tmp_path / "out")), logits_of(model))


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"lora_model.{name}",
        lambda name: name.replace("base_model.model.", "base_model.model._orig_mod."),
        lambda name: name.replace(".self_attn.", "._checkpoint_wrapped_module.self_attn."),
    ],
)
@pytest.mark.parametrize("is_running", [False, True])
def test_wrappers_are_taken_out_of_the_keys(wrapped, is_running, tmp_path):
    model = adapted(llama())
    wanted = load_file(save_adapter(model, tmp_path / "in") / WEIGHTS)
    state = model.state_dict() if is_running else wanted
    save_file({wrapped(name): each for name, each in state.items()}, tmp_path / "in" / "state.safetensors")
    exported(tmp_path / "in" / "state.safetensors", tmp_path / "out", "--strict").expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "out" / WEIGHTS), wanted)


def test_head_of_prompt_tuning(tmp_path):
    def classifier():
        return built("llama", transformers.AutoModelForSequenceClassification)

    config = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3)
    model = randomized(peft.get_peft_model(classifier(), config))
    wanted = load_file(save_adapter(model, tmp_path / "peft") / WEIGHTS)
    torch.save({f"net.{name}": each for name, each in model.state_dict().items()}, tmp_path / "state.pt")
    exported(tmp_path / "state.pt", tmp_path / "out", "--adapter-config", tmp_path / "peft", "--strict").expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "out" / WEIGHTS), wanted)
    assert torch.equal(logits_of(peft.PeftModel.from_pretrained(classifier(), tmp_path / "out")), logits_of(model))


@pytest.mark.parametrize(
    ("setting", "module", "code"), [("target_modules", "no_such_proj", 0), ("modules_to_save", "lm_head", 2)]
)
def test_config_that_lists_more_than_the_weights_have(setting, module, code, tmp_path):
    path = save_adapter(adapted(llama()), tmp_path / "in") / "adapter_config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {setting: [*(config[setting] or []), module]}))
    result = exported(tmp_path / "in", tmp_path / "out").expect(code)
    assert module in result.err
    assert result.kinds("error") == ["adapter-incomplete"] if code else not result.kinds("warnings")


def test_added_rows_that_are_nowhere(tmp_path):
    model = adapted(saved(llama(), tmp_path / "base"), tokens=27, target_modules=["embed_tokens"])
    model.peft_config["default"].save_pretrained(tmp_path)
    torch.save({name: each for name, each in model.state_dict().items() if "lora_" in name}, tmp_path / "state.pt")
    assert exported(tmp_path / "state.pt", tmp_path / "out").expect(2).kinds("error") == ["adapter-incomplete"]


def test_inspect_shows_the_adapter(tmp_path):
    model = adapted(saved(llama(), tmp_path / "base"), modules_to_save=["lm_head"], alpha_pattern={"down_proj": 7})
    layers = model.base_model.model.model.layers
    layers[1].mlp.down_proj.lora_B["default"].weight.data.zero_()
    layers[0].mlp.down_proj.lora_B["default"].weight.data.zero_()
    layers[0].self_attn.q_proj.lora_B["default"].weight.data.zero_()[-1, -1] = 1e-30
    report = ckpt("inspect", save_adapter(model, tmp_path / "adapter"), "--json").expect(0).json
    (facts,) = report["adapters"]
    assert (facts["rank"], facts["alpha"], facts["alpha_pattern"]) == (2, 5, {"down_proj": 7})
    assert (facts["targets"], facts["modules_to_save"]) == (["down_proj", "q_proj"], ["lm_head"])
    assert (facts["base"], facts["layers"], report["warnings"]) == (str(tmp_path / "base"), 4, [])
    assert facts["zero_layers"] == ["model.layers.0.mlp.down_proj", "model.layers.1.mlp.down_proj"]
    shown = " ".join(ckpt("inspect", tmp_path / "adapter").expect(0).out.split())
    assert "Rank 2 Alpha 5; 7 for down_proj Targets down_proj, q_proj (4 layers)" in shown
    assert "Still zero 2 of 4 layers" in shown


def test_inspect_tells_which_of_several_adapters_is_untrained(tmp_path):
    model = adapted(llama(vocab_size=100), target_modules=["embed_tokens"])
    # Only tokens that were seen have moved.
    model.base_model.model.model.embed_tokens.lora_embedding_A["default"].data.zero_()[0, 50] = 1
    model.add_adapter("fresh", peft.LoraConfig(r=3, target_modules=["embed_tokens", "v_proj"]))
    torch.save(model.state_dict(), tmp_path / "state.pt")
    report = ckpt("inspect", tmp_path / "state.pt", "--json").expect(0).json
    found = [(each["name"], each["rank"], each["alpha"], len(each["zero_layers"])) for each in report["adapters"]]
    assert found == [("default", 2, None, 0), ("fresh", 3, None, 3)]
    assert [(each["kind"], "'fresh'" in each["message"]) for each in report["warnings"]] == [("adapter-zero", True)]


@pytest.mark.parametrize(
    "wrong",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: name.removeprefix("base_model.model."),
        lambda name: f"base_model.model.{name}",
        lambda name: name.replace("model.model.", "model."),
        lambda name: name.replace(".weight", ".mine.weight"),
    ],
    ids=["compiled", "no-prefix", "wrapped-twice", "headless", "with-its-name"],
)
def test_load_mismatch_gives_the_rename_that_revives_an_adapter(wrong, tmp_path):
    model = adapted(saved(llama(), tmp_path / "base"), task_type="CAUSAL_LM")
    weights = load_file(save_adapter(model, tmp_path / "dead") / WEIGHTS)
    save_file({wrong(name): each for name, each in weights.items()}, tmp_path / "dead" / WEIGHTS)
    with pytest.warns(UserWarning, match="(?i)missing"):
        assert torch.equal(logits_of(peft.PeftModel.from_pretrained(llama(), tmp_path / "dead")), logits_of(llama()))
    check = ("load-mismatch", tmp_path / "dead", tmp_path / "base", "--json", "--output", tmp_path / "out")
    report = ckpt(*check).expect(1).json
    assert (report["coverage"], report["coverage_if_renamed"], report["output"]) == (0, 1, None)
    ckpt(*check, *(f"--rename={each['rule']}" for each in report["suggested_renames"])).expect(0)
    assert torch.equal(logits_of(peft.PeftModel.from_pretrained(llama(), tmp_path / "out")), logits_of(model))


@pytest.mark.parametrize(
    ("settings", "side"), [({"r": 4}, "shape_mismatch"), ({"target_modules": ["q_proj"]}, "unexpected")]
)
def test_load_mismatch_reads_the_config_as_peft_would(settings, side, tmp_path):
    path = save_adapter(adapted(saved(llama(), tmp_path / "base")), tmp_path / "in") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    report = ckpt("load-mismatch", tmp_path / "in", tmp_path / "base", "--json").expect(1).json
    assert "base_model.model.model.layers.1.mlp.down_proj.lora_B.weight" in [each["name"] for each in report[side]]
