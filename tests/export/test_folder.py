"""What a model's folder holds beside the mapped weights, and how it checks itself."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import corpus
from support.cli import ckpt
from support.hub_models import case, change_config, change_weights, weights

LLAMA, MIXTRAL = "LlamaForCausalLM", "MixtralForCausalLM"


def convert(folder, *flags, source="run"):
    return ckpt("convert-zero", folder / source, folder / "out", "--force", "--no-fsync", "--json", *flags).expect(0)


def refusal(folder, *flags, source="run"):
    done = ckpt("convert-zero", folder / source, folder / "refused", "--json", *flags).expect(2)
    assert not (folder / "refused").exists()
    return done.json["error"]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def side_files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".safetensors")
    found = {str(path.relative_to(folder)): path.read_text() for path in paths}
    return {name: text for name, text in found.items() if name not in ("config.json", "generation_config.json")}


@pytest.mark.parametrize("class_name", ["WhisperForConditionalGeneration", "T5ForConditionalGeneration"])
def test_tied_names_are_left_out_as_save_pretrained_does(class_name, tmp_path):
    folder = case(class_name, tmp_path)
    assert convert(folder).json["warnings"] == []
    corpus.assert_same_bits(weights(folder / "out"), weights(folder / "saved"))
    convert(folder, "--tied", "copy")
    corpus.assert_same_bits(weights(folder / "out"), torch.load(folder / "run/pytorch_model.bin"))
    for command in ("diff-state", "load-mismatch"):
        ckpt(command, folder / "out", folder / "saved").expect(0)
        ckpt(command, folder / "saved", folder / "out").expect(0)


def test_a_head_that_is_not_tied_after_all(tmp_path):
    folder = case("GPT2LMHeadModel", tmp_path)
    change_weights(folder / "run", lambda tensors: tensors | {"lm_head.weight": tensors["lm_head.weight"] + 1})
    assert convert(folder).json["warnings"] == []
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "out")
    assert not model.config.tie_word_embeddings
    corpus.assert_same_bits(model.state_dict(), torch.load(folder / "run/pytorch_model.bin"))
    assert ckpt("diff-state", folder / "out", folder / "saved", "--json").expect(1).json["changed"]


def test_a_tie_that_the_config_does_not_make_is_written_twice(tmp_path):
    folder = case("GPT2LMHeadModel", tmp_path)
    for name in ("run", "saved"):
        change_config(folder / name, tie_word_embeddings=False)
    assert convert(folder).json["warnings"] == []
    assert "lm_head.weight" in weights(folder / "out")
    ckpt("diff-state", folder / "run", folder / "saved").expect(1)


@pytest.mark.parametrize(
    "changes",
    [{"num_hidden_layers": 4}, {"num_local_experts": 5}, {"vocab_size": 9999}],
    ids=str,
)
@pytest.mark.parametrize("source", ["run", "saved"])
def test_sizes_that_the_config_does_not_have(changes, source, tmp_path):
    folder = case(MIXTRAL, tmp_path)
    change_config(folder / source, **changes)
    error = refusal(folder, source=source)
    assert (error["kind"], *changes) == ("config-misfit", *(key for key in changes if key in error["message"]))
    assert convert(folder, "--accept", "config-misfit", source=source).kinds("warnings") == ["config-misfit"]


def test_added_tokens_are_counted_into_the_config(tmp_path):
    folder = case(LLAMA, tmp_path)
    trained = torch.load(folder / "run/pytorch_model.bin")
    change_config(folder / "run", vocab_size=len(trained["lm_head.weight"]) - 3)
    assert convert(folder).json["warnings"] == []
    corpus.assert_same_bits(transformers.AutoModelForCausalLM.from_pretrained(folder / "out").state_dict(), trained)


def test_an_embedding_with_several_rows_for_each_token_is_not_taken_for_added_tokens(tmp_path):
    assert not convert(case("CsmDepthDecoderForCausalLM", tmp_path)).says("tokens")


def test_a_count_that_only_happens_to_be_the_default_is_not_checked(tmp_path):
    assert convert(case("FastSpeech2ConformerModel", tmp_path)).json["warnings"] == []


def test_a_part_of_a_model_is_not_passed_off_as_all(tmp_path):
    folder = case(LLAMA, tmp_path)
    assert "does not tie lm_head.weight" in refusal(folder, "--exclude", "lm_head.*")["message"]
    assert refusal(folder, "--exclude", "*.1.mlp.*", "--base", folder / "base")["kind"] == "base-differs"
    assert refusal(folder, "--exclude", "*.layers.*")["kind"] == "config-misfit"


@pytest.mark.parametrize("prefix", ["module.", "model.", "_orig_mod.", "base_model.model.", "student.net."])
def test_a_wrappers_prefix_is_stripped(prefix, tmp_path):
    folder = case(MIXTRAL, tmp_path)
    inner = ".layers.1._checkpoint_wrapped_module."
    change_weights(folder / "run", lambda ts: {prefix + k.replace(".layers.1.", inner): v for k, v in ts.items()})
    found = convert(folder).json
    assert (found["warnings"], any(f"`{prefix}`" in note for note in found["notes"])) == ([], True)
    corpus.assert_same_bits(weights(folder / "out"), weights(folder / "saved"))


def test_another_models_config(tmp_path):
    folder = case(LLAMA, tmp_path / "llama")
    shutil.copy(case("GPT2LMHeadModel", tmp_path / "gpt2") / "run/config.json", folder / "run")
    assert refusal(folder)["kind"] == "config-misfit"


def test_what_transformers_drops_on_loading_is_carried_over(tmp_path):
    folder = case("DeepseekV3ForCausalLM", tmp_path / "case")
    heads = {k.replace(".layers.2.", ".layers.3."): v for k, v in weights(folder / "base").items() if ".layers.2." in k}
    heads["model.layers.3.eh_proj.weight"] = torch.rand(4, 4)
    change_weights(folder / "base", lambda tensors: tensors | heads)
    found = convert(folder, "--base", folder / "base").json
    assert found["warnings"] == []
    corpus.assert_same_bits(weights(folder / "out"), weights(folder / "saved") | heads)

    run = corpus.source("hf-mixtral-z3")
    ckpt("convert-zero", run, tmp_path / "base").expect(0)
    wanted = weights(tmp_path / "base")
    head = {"model.layers.9.eh_proj.weight": torch.rand(4, 4)}
    change_weights(tmp_path / "base", lambda tensors: {k: v * 0 for k, v in tensors.items()} | head)
    assert "drops on loading" in ckpt("convert-zero", run, tmp_path / "a", "--base", tmp_path / "base", "--strict").err
    corpus.assert_same_bits(weights(tmp_path / "a"), wanted | head)
    ckpt("diff-state", run, tmp_path / "a").expect(0)
    ckpt("load-mismatch", run, tmp_path / "a").expect(0)
    ckpt("convert-zero", run, tmp_path / "b", "--base", tmp_path / "base", "--exclude", "*.eh_proj.*").expect(0)
    corpus.assert_same_bits(weights(tmp_path / "b"), wanted)


def test_mtp_heads_are_carried_over(tmp_path):
    folder = case("Qwen3NextForCausalLM", tmp_path)
    heads = {k.replace("model.", "mtp."): v for k, v in weights(folder / "base").items() if ".layers.0." in k}
    change_weights(folder / "base", lambda tensors: tensors | heads)
    assert convert(folder, "--base", folder / "base").json["warnings"] == []
    corpus.assert_same_bits(weights(folder / "out"), weights(folder / "saved") | heads)
    ckpt("diff-state", folder / "run", folder / "out").expect(0)
    ckpt("diff-state", folder / "saved", folder / "out").expect(1)
    ckpt("load-mismatch", folder / "out", folder / "out/config.json").expect(0)
    ckpt("load-mismatch", folder / "run", folder / "base", "--output", folder / "mended").expect(0)
    corpus.assert_same_bits(weights(folder / "mended"), weights(folder / "out"))


def test_what_a_16_bit_run_held_in_fp32_stays_so_in_a_model_folder(tmp_path):
    folder = case(LLAMA, tmp_path)
    change_weights(
        folder / "run", lambda ts: {k: v if k == "model.norm.weight" else v.bfloat16() for k, v in ts.items()}
    )
    convert(folder, "--dtype", "bf16")
    corpus.assert_same_bits(weights(folder / "out"), torch.load(folder / "run/pytorch_model.bin"))
    ckpt("convert-zero", folder / "run", folder / "one.safetensors", "--dtype", "bf16").expect(0)
    assert {each.dtype for each in load_file(folder / "one.safetensors").values()} == {torch.bfloat16}


def test_an_fp32_run_keeps_in_fp32_what_transformers_would(tmp_path):
    folder = case("DeepseekV3ForCausalLM", tmp_path)
    model = transformers.DeepseekV3ForCausalLM.from_pretrained(folder / "saved", dtype=torch.bfloat16)
    model.save_pretrained(folder / "halved")
    convert(folder, "--dtype", "bf16")
    assert {each.dtype for each in weights(folder / "out").values()} == {torch.bfloat16, torch.float32}
    corpus.assert_same_bits(weights(folder / "out"), weights(folder / "halved"))


@pytest.mark.parametrize("name", ["hf-llama-z2", "hf-llama-z3"])
def test_masters_are_not_taken_for_fp32_weights(name, tmp_path):
    ckpt("convert-zero", corpus.source(name), tmp_path / "out", "--dtype", "bf16").expect(0)
    assert {each.dtype for each in weights(tmp_path / "out").values()} == {torch.bfloat16}


def test_a_folder_that_is_no_models_gives_only_known_files(tmp_path):
    folder = case(LLAMA, tmp_path)
    write(folder / "run", {"config.json": '{"lr": 1}', "notes.txt": "mine", "train.py": "", "vocab.txt": "a"})
    convert(folder)
    assert side_files(folder / "out") == {"vocab.txt": "a"}


@pytest.mark.parametrize(
    ("own", "taken"),
    [
        ({"tokenizer_config.json": '{"chat_template": "run"}'}, []),
        ({"tokenizer_config.json": "{}", "chat_template.jinja": "run"}, []),
        ({"tokenizer_config.json": "{}"}, ["chat_template.json"]),
        ({"chat_template.jinja": "run"}, ["tokenizer.json", "tokenizer_config.json"]),
    ],
)
def test_the_runs_tokenizer_and_template_win_as_a_set(own, taken, tmp_path):
    folder = case(LLAMA, tmp_path)
    names = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json"]
    write(folder / "base", dict.fromkeys([*names, "additional_chat_templates/a.jinja"], '{"from": "base"}'))
    write(folder / "run", own)
    convert(folder, "--base", folder / "base")
    assert side_files(folder / "out") == own | dict.fromkeys(taken, '{"from": "base"}')


@pytest.mark.parametrize("base", ["pipeline", "pipeline/unet"])
def test_a_diffusers_component(base, tmp_path):
    trained, stem = corpus.expected("z2-fp32-w2"), "diffusion_pytorch_model"
    write(tmp_path / "pipeline", {"model_index.json": "{}", "scheduler/scheduler_config.json": "{}"})
    for name, tensors in (("unet", trained), ("vae", {"conv.weight": torch.ones(3)})):
        write(tmp_path / "pipeline" / name, {"config.json": json.dumps({"_class_name": name})})
        save_file({k: v * 0 for k, v in tensors.items()}, tmp_path / "pipeline" / name / f"{stem}.safetensors")
    command = ["convert-zero", corpus.source("z2-fp32-w2"), tmp_path / "out", "--base", tmp_path / base, "--force"]
    ckpt(*command, "--max-shard-size", "1KB").expect(0)
    assert (tmp_path / "out" / f"{stem}.safetensors.index.json").exists()
    ckpt(*command).expect(0)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["config.json", f"{stem}.safetensors"]
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"_class_name": "unet"}
    corpus.assert_same_bits(weights(tmp_path / "out"), trained)
