"""A folder's config is the trained model's, and nothing else in the folder wins."""

import json

import peft
import pytest
import torch
import transformers
from hub_names.derive_shapes import untruths
from hub_names.models import on_meta
from safetensors.torch import load_file, save_file

import ckpt_cli
from ckpt_cli.core.models.hub_names.expected import expected_of
from support.cli import ckpt, ckpt_process
from support.hints import flag_in, follows
from support.hub_models import change_config
from support.tiny_models import SETTINGS, assert_behaves_as, loaded, logits, tiny

LLAMA, BERT = "LlamaForCausalLM", "BertForMaskedLM"


def export(folder, *flags, source="run", code=0):
    return ckpt("export", folder / source, folder / "out", "--no-fsync", "--json", *flags).expect(code)


def save_state(model, folder, change=lambda state: state):
    folder.mkdir(exist_ok=True)
    torch.save(change(model.state_dict()), folder / "pytorch_model.bin")


def settings_in(path):
    return json.loads(path.read_text())


def write_tokenizer(folder, **tokens):
    listed = {str(number): {"content": f"<{number}>"} for number in tokens.values()}
    named = {role: f"<{number}>" for role, number in tokens.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": listed, **named}))


def lora_on(model, **settings):
    targets = ["query"] if "Bert" in type(model).__name__ else ["q_proj"]
    config = peft.LoraConfig(
        **{"r": 2, "lora_alpha": 6, "target_modules": targets, "init_lora_weights": False} | settings
    )
    return peft.get_peft_model(model, config).eval()


@pytest.mark.parametrize(
    ("class_name", "changes"),
    [
        (LLAMA, {"attention_bias": True, "mlp_bias": True, "head_dim": 4, "hidden_act": "prelu"}),
        ("Qwen3MoeForCausalLM", {"mlp_only_layers": [1], "num_hidden_layers": 4, "decoder_sparse_step": 2}),
        ("GPT2LMHeadModel", {"n_inner": 20, "add_cross_attention": True}),
        ("T5ForConditionalGeneration", {"feed_forward_proj": "gated-gelu", "num_decoder_layers": 3}),
        (BERT, {"is_decoder": True, "add_cross_attention": True, "type_vocab_size": 5}),
        ("ViTForImageClassification", {"qkv_bias": False, "image_size": [8, 12], "num_labels": 0}),
    ],
)
def test_the_derived_shapes_follow_other_settings_than_the_defaults(class_name, changes):
    model_class = getattr(transformers, class_name)
    model = on_meta(model_class, model_class.config_class(**SETTINGS[class_name] | changes))
    assert untruths(model, None)[0] == []
    assert len(expected_of(class_name, model.config.to_dict()).shapes) > 0.8 * len(model.state_dict())


@pytest.mark.parametrize("value", [10**30, "many", [1] * 9, -1, None, 2.5, {"a": 1}])
def test_a_config_with_absurd_sizes_is_not_followed(value):
    assert len(expected_of(LLAMA, dict.fromkeys(SETTINGS[LLAMA], value)).shapes) <= 3


def test_load_mismatch_reads_a_config_without_torch(tmp_path):
    tiny("Qwen2ForCausalLM").save_pretrained(tmp_path)
    prelude = "import sys; sys.modules['torch'] = sys.modules['transformers'] = None"
    ckpt_process("load-mismatch", tmp_path, tmp_path / "config.json", prelude=prelude).expect(0)
    change_config(tmp_path, intermediate_size=25)
    assert (
        len(ckpt("load-mismatch", tmp_path, tmp_path / "config.json", "--json").expect(1).json["shape_mismatch"]) == 6
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: {k: v for k, v in state.items() if "1.mlp.up" not in k}, "make up model.layers.1.mlp.up_proj"),
        (
            lambda state: state | {"model.layers.0.mlp.up_proj.bias": torch.rand(24)},
            "drop model.layers.0.mlp.up_proj.b",
        ),
        (lambda state: state | {"model.layers.0.mlp.up_proj.weight": torch.rand(25, 16)}, "reject model.layers.0.mlp"),
    ],
)
def test_what_from_pretrained_would_report_is_refused_without_a_base(change, words, tmp_path):
    (model := tiny(LLAMA)).save_pretrained(tmp_path / "run")
    (tmp_path / "run/model.safetensors").unlink()
    save_state(model, tmp_path / "run", change)
    error = export(tmp_path, code=2).json["error"]
    assert (error["kind"], words in error["message"]) == ("config-misfit", True)


@pytest.mark.parametrize(
    ("base", "trained"),
    [
        (LLAMA, "LlamaForTokenClassification"),
        (BERT, "BertForSequenceClassification"),
        (BERT, "BertForTokenClassification"),
    ],
)
def test_the_class_and_the_labels_follow_the_weights(base, trained, tmp_path):
    tiny(base).save_pretrained(tmp_path / "base")
    live = tiny(trained, base, num_labels=3)
    save_state(live, tmp_path / "run", lambda state: {f"model.{name}": each for name, each in state.items()})
    assert export(tmp_path, "--base", tmp_path / "base", "--strict").says(f"names {trained}, and has 3 labels")
    assert_behaves_as(tmp_path / "out", live)
    export(tmp_path, "--base", tmp_path / "base", "--force", "--set", 'id2label=["no", "maybe", "yes"]')
    assert assert_behaves_as(tmp_path / "out", live).config.label2id == {"no": 0, "maybe": 1, "yes": 2}
    wrong = export(tmp_path, "--base", tmp_path / "base", "--force", "--set", 'id2label=["no", "yes"]', code=2)
    assert wrong.json["error"]["kind"] in ("config-misfit", "trained-unused")


@follows
def test_two_classes_with_the_same_weights_need_a_flag(tmp_path):
    tiny(BERT).save_pretrained(tmp_path / "base")
    save_state(tiny("BertForSequenceClassification", BERT, num_labels=1), tmp_path / "run")
    hint = export(tmp_path, "--base", tmp_path / "base", code=2).json["error"]["hint"]
    export(tmp_path, "--base", tmp_path / "base", *flag_in(hint, "--set"))
    assert f"architectures={type(loaded(tmp_path / 'out')).__name__}" in hint


def test_a_wrappers_class_and_added_layers_are_mended(tmp_path):
    (live := tiny("Qwen2ForCausalLM")).save_pretrained(tmp_path / "run")
    stale = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "architectures": ["FSDPQwen2ForCausalLM"]}
    change_config(tmp_path / "run", **stale)
    export(tmp_path, "--strict")
    assert_behaves_as(tmp_path / "out", live)


def test_fewer_tokens_need_the_tokenizers_word(tmp_path):
    (live := tiny(LLAMA)).save_pretrained(tmp_path / "run")
    change_config(tmp_path / "run", vocab_size=64)
    assert export(tmp_path, code=2).json["error"]["kind"] == "config-misfit"
    write_tokenizer(tmp_path / "run", unk_token=39)
    export(tmp_path, "--strict")
    assert_behaves_as(tmp_path / "out", live)


def test_set_and_config(tmp_path):
    (live := tiny(LLAMA)).save_pretrained(tmp_path / "saved")
    save_state(live, tmp_path / "run")
    assert export(tmp_path, "--set", "a=1", code=2).kinds("error") == ["usage"]
    (tmp_path / "saved/config.json").rename(tmp_path / "mine.json")
    export(tmp_path, "--config", tmp_path / "mine.json")
    assert_behaves_as(tmp_path / "out", live)
    ckpt_cli.export(tmp_path / "run", tmp_path / "long", config=tmp_path / "mine.json", set={"rope_theta": 5e5})
    assert loaded(tmp_path / "long").config.rope_parameters["rope_theta"] == 5e5
    for bad in ("vocab_size", "dtype=float16", "id2label=[1,", "vocab_size.a=1"):
        assert export(tmp_path, "--config", tmp_path / "mine.json", "--set", bad, code=2).kinds("error") == ["usage"]
    wrong = export(tmp_path, "--force", "--config", tmp_path / "mine.json", "--set", "vocab_size=39", code=2)
    assert wrong.json["error"]["kind"] == "config-misfit"


def test_rope_is_written_for_both_releases(tmp_path):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 5e5}
    (live := tiny(LLAMA, rope_parameters=rope)).save_pretrained(tmp_path / "run")
    export(tmp_path)
    assert_behaves_as(tmp_path / "out", live)
    change_config(tmp_path / "out", rope_parameters=None)  # which leaves what transformers 4 reads
    assert_behaves_as(tmp_path / "out", live)


def test_a_merge_is_the_default_and_stops_at_the_runs_end_token(tmp_path):
    tiny(LLAMA).save_pretrained(tmp_path / "base")
    live = lora_on(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    live.save_pretrained(tmp_path / "run")
    assert export(tmp_path, "--strict").says("Found no tokenizer")
    write_tokenizer(tmp_path / "run", eos_token=38, pad_token=39)
    notes = export(tmp_path, "--strict", "--force").json["notes"]
    assert [note.split()[0] for note in notes] == ["Merged", "Left", "The"]
    merged = loaded(tmp_path / "out")
    torch.testing.assert_close(logits(merged), logits(live))
    assert (merged.generation_config.eos_token_id, merged.generation_config.pad_token_id) == ([38, 2], 39)
    assert (merged.config.eos_token_id, merged.config.pad_token_id) == (38, 39)
    ckpt("export", tmp_path / "run", tmp_path / "adapter", "--format", "peft").expect(0)
    assert (
        load_file(tmp_path / "adapter/adapter_model.safetensors").keys() == peft.get_peft_model_state_dict(live).keys()
    )


def test_a_merged_classifier_does_without_the_bases_head_but_not_without_its_pooler(tmp_path):
    for name in (LLAMA, BERT):
        tiny(name).save_pretrained(tmp_path / name)
    reward = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / LLAMA, num_labels=1)
    reward.resize_token_embeddings(41, mean_resizing=False)
    (live := lora_on(reward, task_type="SEQ_CLS")).save_pretrained(tmp_path / "run")
    export(tmp_path, "--strict")
    torch.testing.assert_close(logits(loaded(tmp_path / "out")), logits(live))
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / BERT)
    lora_on(classifier, task_type="SEQ_CLS").save_pretrained(tmp_path / "bert")
    assert "bert.pooler.dense" in ckpt("export", tmp_path / "bert", tmp_path / "refused").expect(2).err


def test_norms_that_were_trained_beside_an_adapter_go_into_its_file(tmp_path):
    tiny(LLAMA).save_pretrained(tmp_path / "base")
    live = lora_on(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    live.base_model.model.model.norm.weight.data += 0.5
    save_state(live, tmp_path / "run")
    live.peft_config["default"].save_pretrained(tmp_path / "run")
    export(tmp_path, "--format", "peft")
    again = peft.PeftModel.from_pretrained(loaded(tmp_path / "base"), tmp_path / "out")
    torch.testing.assert_close(logits(again), logits(live))


def test_a_trainers_record_gives_an_adapter_on_fused_experts(tmp_path):
    tiny("Qwen3MoeForCausalLM").save_pretrained(tmp_path / "base")
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    live = lora_on(loaded(tmp_path / "base"), target_parameters=experts)
    save_state(live, tmp_path / "run")
    (tmp_path / "record.json").write_text(json.dumps({"r": 2, "lora_alpha": 6}))
    export(tmp_path, "--format", "peft", "--adapter-config", tmp_path / "record.json")
    again = peft.PeftModel.from_pretrained(loaded(tmp_path / "base"), tmp_path / "out")
    torch.testing.assert_close(logits(again), logits(live))


def test_renames_come_before_the_base_is_compared(tmp_path):
    (live := tiny(LLAMA)).save_pretrained(tmp_path / "base")
    live.model.embed_tokens.weight.data += 1
    own = {name.replace("model.embed_tokens", "tokens"): each for name, each in live.state_dict().items()}
    save_file({name: each for name, each in own.items() if "norm" not in name}, tmp_path / "in.safetensors")
    export(tmp_path, "--base", tmp_path / "base", "--rename", "^tokens=model.embed_tokens", source="in.safetensors")
    assert_behaves_as(tmp_path / "out", live)


@pytest.mark.parametrize("name", ["consolidated.safetensors", "generation_config.json", "hf_quant_config.json"])
def test_files_in_the_output_that_would_win_are_refused(name, tmp_path):
    tiny(BERT).save_pretrained(tmp_path / "run")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("{}")
    error = export(tmp_path, "--force", code=2).json["error"]
    assert (error["kind"], name in error["message"]) == ("exists", True)


def test_a_sentence_transformers_state_dict_is_dealt_out_to_its_modules(tmp_path):
    (encoder := tiny("BertModel", BERT)).save_pretrained(base := tmp_path / "base")
    modules = [{"name": "0", "path": ""}, {"name": "1", "path": "1_Dense"}]
    (base / "modules.json").write_text(json.dumps(modules))
    (base / "1_Dense").mkdir()
    (base / "1_Dense/config.json").write_text("{}")
    save_file({"linear.weight": torch.zeros(4, 16)}, base / "1_Dense/model.safetensors")
    save_state(encoder, tmp_path / "run")
    assert export(tmp_path, "--base", base, code=2).json["error"]["kind"] == "missing-weights"
    dense = {"1.linear.weight": torch.rand(4, 16)}
    save_state(encoder, tmp_path / "run", lambda state: {f"0.auto_model.{k}": v for k, v in state.items()} | dense)
    export(tmp_path, "--base", base, "--strict")
    assert torch.equal(load_file(tmp_path / "out/1_Dense/model.safetensors")["linear.weight"], dense["1.linear.weight"])
    torch.testing.assert_close(loaded(tmp_path / "out").state_dict(), encoder.state_dict())


def test_timms_config_counts_the_new_heads_classes(tmp_path):
    config = {"architecture": "x", "num_classes": 9, "pretrained_cfg": {"classifier": "fc", "num_classes": 9}}
    for name, count in (("base", 9), ("run", 3)):
        (tmp_path / name).mkdir()
        save_file(
            {"conv.weight": torch.rand(4, 4), "fc.weight": torch.rand(count, 4)}, tmp_path / name / "model.safetensors"
        )
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    export(tmp_path, "--base", tmp_path / "base", "--strict")
    written = settings_in(tmp_path / "out/config.json")
    assert (written["num_classes"], written["pretrained_cfg"]["num_classes"]) == (3, 3)


def test_all_tags_notices_a_side_file_of_the_run_and_force_redoes_it(tmp_path):
    tiny(LLAMA).save_pretrained(save := tmp_path / "run/checkpoint-2")
    (save / "trainer_state.json").write_text('{"global_step": 2}')

    def states(*flags):
        done = ckpt("export", tmp_path / "run", tmp_path / "{step}", "--all-tags", "--no-fsync", "--json", *flags)
        return [each["state"] for each in done.expect(0).json["outputs"]]

    assert (states(), states(), states("--force")) == (["written"], ["up-to-date"], ["written"])
    for text in ("old", "new"):
        (tmp_path / "run/chat_template.jinja").write_text(text)
        assert (states(), (tmp_path / "2/chat_template.jinja").read_text()) == (["written"], text)


@pytest.mark.parametrize(("typed", "meant"), [("merge", "export"), ("convert", "export"), ("diff", "diff-state")])
def test_a_command_that_people_expect_is_answered_with_ours(typed, meant):
    assert f"`ckpt {meant} " in ckpt(typed, "a", "b").expect(2).err
