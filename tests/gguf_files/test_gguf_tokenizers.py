"""The tokenizer in a GGUF file. scripts/check-gguf compares llama.cpp's ids."""

import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
import transformers
from gguf import TokenType

from support import gguf_models
from support.gguf_models import BYTE_LEVEL, ROWS, TEMPLATE, edit, export, read, save_tokenizer, tokenizer_of
from support.refusals import edit_json


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    gguf_models.build("llama").save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def _model(weights, _in_its_own_folder):
    shutil.copytree(weights, "model")


def exported(*flags):
    export("model", "model.gguf", "--strict", *flags).expect(0)
    return {key.removeprefix("tokenizer.").removeprefix("ggml."): value for key, value in read()[0].items()}


@pytest.mark.parametrize("kind", BYTE_LEVEL)
def test_byte_level_bpe_is_known_by_its_steps_whatever_was_added(kind):
    save_tokenizer(kind, "model")
    found, tokenizer = exported(), tokenizer_of(kind)
    assert (found["model"], found["pre"], found["chat_template"]) == ("gpt2", kind, TEMPLATE)
    assert found["tokens"][: len(tokenizer)] == tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    assert found["merges"] == list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]))
    types = dict(zip(found["tokens"], found["token_type"], strict=True))
    wanted = [TokenType.NORMAL, TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNUSED]
    assert [types[each] for each in ("a", "<|im_end|>", "🦙", f"[PAD{ROWS - 1}]")] == wanted
    assert (found["bos_token_id"], found["eos_token_id"], found["add_bos_token"]) == (1, 2, kind == "llama-bpe")


def test_transformers_gives_the_same_ids_from_the_file():
    gguf_models.save("qwen2", "qwen")
    export("qwen").expect(0)
    loaded, lines = transformers.AutoTokenizer.from_pretrained(".", gguf_file="model.gguf"), gguf_models.lines(200, 3)
    assert loaded(lines).input_ids == tokenizer_of("qwen2")(lines).input_ids


@pytest.mark.parametrize("kind", ["llama-spm", "model-only"])
def test_sentencepiece_merges_in_the_order_of_its_model_with_and_without_that_file(kind):
    save_tokenizer(kind, "model")
    found, model = exported(), sentencepiece.SentencePieceProcessor(model_proto=gguf_models.sentencepiece_model())
    assert (found["model"], found["add_space_prefix"], found["add_bos_token"]) == ("llama", True, True)
    assert found["tokens"][: len(model)] == [model.id_to_piece(index) for index in range(len(model))]
    assert found["token_type"][:259] == [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256]
    merged = [index for index in range(259, len(model)) if len(found["tokens"][index]) > 1]
    assert len({found["scores"][index] for index in merged}) == len(merged) > 100
    assert sorted(merged, key=found["scores"].__getitem__) == sorted(merged, key=model.get_score)


def test_gemmas_runs_of_spaces_stay_normal_and_phis_name_strips_whitespace():
    save_tokenizer("gemma", "model")
    found = exported()
    types = dict(zip(found["tokens"], found["token_type"], strict=True))
    assert (types["▁▁"], types["\n\n"], found["add_space_prefix"]) == (TokenType.NORMAL, TokenType.USER_DEFINED, False)
    assert found["general.name"] == "Llama"
    save_tokenizer("phi-3", "model")
    assert exported("--force")["general.name"] == "Phi-3"


def test_a_space_at_the_start_alone_is_noted():
    save_tokenizer("metaspace", "model")
    edit("model/tokenizer.json", lambda saved: saved["pre_tokenizer"].update(prepend_scheme="first"))
    assert export().expect(0).says("a space after every added token")


def test_vocab_and_merges_without_tokenizer_json():
    save_tokenizer("qwen2", "model")
    wanted, tokenizer = exported(), tokenizer_of("qwen2")
    Path("model/tokenizer.json").unlink()
    tokenizer.backend_tokenizer.model.save("model")
    assert export("model", "other.gguf").expect(2).kinds("error") == ["unknown-tokenizer"]
    added = {index: token.__getstate__() for index, token in tokenizer.added_tokens_decoder.items()}
    edit_json("model/tokenizer_config.json", tokenizer_class="Qwen2Tokenizer", added_tokens_decoder=added)
    assert exported("--force") == wanted


def test_the_runs_end_tokens_go_in():
    save_tokenizer("qwen2", "model")
    ids = tokenizer_of("qwen2").convert_tokens_to_ids(["<tool>", "<|im_end|>", "🦙", "two words"])
    edit_json("model/tokenizer_config.json", eos_token="<tool>")
    edit_json("model/generation_config.json", eos_token_id=ids[1:])
    found = exported()
    assert [found[f"{name}_token_id"] for name in ("eos", "eot", "eom")] == [ids[0], *ids[2:]]
    assert found["token_type"][ids[0]] == TokenType.CONTROL
    found = exported("--force", "--set", "eos_token_id=300")
    assert (found["eos_token_id"], found["eot_token_id"], "eom_token_id" in found) == (ids[0], 300, False)
    edit_json("model/generation_config.json", eos_token_id=[*ids, 0])
    assert export("model", "other.gguf").expect(2).kinds("error") == ["tokenizer-differs"]


def test_named_templates():
    save_tokenizer("qwen2", "model")
    Path("model/chat_template.jinja").unlink()
    templates = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    edit_json("model/tokenizer_config.json", chat_template=templates)
    found = exported()
    assert (found["chat_template"], found["chat_templates"], found["chat_template.tool_use"]) == (
        "a",
        ["tool_use"],
        "b",
    )


def first_split(saved):
    return saved["pre_tokenizer"]["pretokenizers"][0]


@pytest.mark.parametrize(
    ("tokenizer", "change", "kind"),
    [
        ("qwen2", lambda saved: first_split(saved).update(pattern={"Regex": r"\w+"}), "unknown-tokenizer"),
        ("qwen2", lambda saved: first_split(saved).update(behavior="MergedWithNext"), "unknown-tokenizer"),
        ("qwen2", lambda saved: saved.update(normalizer={"type": "Lowercase"}), "unknown-tokenizer"),
        ("qwen2", lambda saved: saved["model"].update(ignore_merges=True), "unknown-tokenizer"),
        ("qwen2", lambda saved: saved["model"].update(type="Unigram"), "unknown-tokenizer"),
        ("gpt-2", lambda saved: saved["pre_tokenizer"].update(add_prefix_space=True), "unknown-tokenizer"),
        ("gpt-2", lambda saved: saved["added_tokens"][-1].update(content="a"), "unknown-tokenizer"),
        ("llama-spm", lambda saved: saved["model"].update(byte_fallback=False), "unknown-tokenizer"),
        ("llama-spm", lambda saved: saved["post_processor"]["single"].reverse(), "unknown-tokenizer"),
        ("llama-spm", lambda saved: saved["added_tokens"][-1].update(normalized=True), "tokenizer-differs"),
        ("qwen2", lambda saved: saved["added_tokens"][-1].update(lstrip=True), "tokenizer-differs"),
        ("qwen2", lambda saved: saved["added_tokens"][-1].update(rstrip=True), "tokenizer-differs"),
        ("phi-3", lambda saved: saved["added_tokens"][-1].update(rstrip=False), "tokenizer-differs"),
        ("qwen2", lambda saved: saved["model"]["vocab"].update(more=ROWS), "base-differs"),
        ("qwen2", lambda saved: saved["model"].update(vocab=[1]), "corrupt"),
        ("qwen2", lambda saved: saved["added_tokens"][-1].update(content="\ud800"), "corrupt"),
    ],
)
def test_what_llama_cpp_would_tokenize_otherwise_is_not_written(tokenizer, change, kind):
    save_tokenizer(tokenizer, "model")
    edit("model/tokenizer.json", change)
    assert export().expect(2).kinds("error") == [kind]
    assert not Path("model.gguf").exists()


def test_no_tokenizer_and_a_damaged_one():
    assert export().expect(2).kinds("error") == ["no-tokenizer"]
    Path("model/tokenizer.model").write_bytes(gguf_models.sentencepiece_model()[:999])
    assert export().expect(2).kinds("error") == ["corrupt"]


def test_the_bases_tokenizer_lacks_the_tokens_that_training_added():
    save_tokenizer("qwen2", "model")
    gguf_models.build("llama", vocab_size=ROWS + 2).save_pretrained("run")
    Path("model/model.safetensors").unlink()
    assert export("run", "model.gguf", "--base", "model").expect(2).kinds("error") == ["tokenizer-differs"]


def test_an_ordinary_token_ends_a_text_unless_it_is_the_config_classes_default():
    save_tokenizer("qwen2", "model")
    edit_json("model/generation_config.json", eos_token_id=[2, 300], _from_model_config=True)
    assert exported()["eot_token_id"] == 300
    Path("model/generation_config.json").unlink()
    edit_json("model/config.json", eos_token_id=301)
    assert exported("--force")["eot_token_id"] == 301
    edit("model/tokenizer.json", lambda saved: saved["added_tokens"].pop(2))
    edit_json("model/tokenizer_config.json", eos_token="<tool>")
    edit_json("model/config.json", eos_token_id=2)
    assert "eot_token_id" not in exported("--force")


@pytest.mark.parametrize(
    ("file", "settings", "kind"),
    [
        ("tokenizer_config", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, "unknown-tokenizer"),
        ("tokenizer_config", {"eos_token": "<new>"}, "tokenizer-differs"),
        ("tokenizer_config", {"additional_special_tokens": ["<new>"]}, "tokenizer-differs"),
        ("tokenizer_config", {"extra_special_tokens": {"image_token": "<new>"}}, "tokenizer-differs"),
        ("tokenizer_config", {"split_special_tokens": True}, "tokenizer-differs"),
        ("generation_config", {"eos_token_id": [2, ROWS - 1]}, "tokenizer-differs"),
    ],
)
def test_settings_that_the_vocabulary_does_not_show_are_not_lost(file, settings, kind):
    save_tokenizer("gpt-2", "model")
    edit_json(f"model/{file}.json", **settings)
    assert export().expect(2).kinds("error") == [kind]


def test_a_piece_that_the_settings_make_special_is_matched_whole():
    save_tokenizer("gpt-2", "model")
    edit_json("model/tokenizer_config.json", extra_special_tokens=[tokenizer_of("gpt-2").convert_ids_to_tokens(300)])
    assert exported()["token_type"][299:301] == [TokenType.NORMAL, TokenType.CONTROL]
