"""Commands judge a quantized weight by its numbers, and a folder's config agrees with its weights."""

import re

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpt_cli
from support import corpus
from support.cli import ckpt
from support.hints import follows, words
from support.hub_models import change_config, change_weights, weights
from support.quantized_models import (
    BLOCKS,
    CASES,
    by_formula,
    config_of,
    copy_of,
    family_model,
    loaded,
    model_of,
    saved_in_fp8,
    saved_like_gptq,
)

QLORA = CASES / "qlora"
QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture
def fp8(tmp_path):
    return saved_in_fp8(model_of(), tmp_path / "fp8")


@pytest.fixture
def plain(tmp_path):
    model_of().save_pretrained(tmp_path / "plain")
    return tmp_path / "plain"


def assert_plain(folder, wanted):
    assert "quantization_config" not in config_of(folder)
    corpus.assert_same_bits(loaded(folder).state_dict(), wanted)


@pytest.mark.parametrize("quantize", [saved_in_fp8, saved_like_gptq])
def test_a_quantized_base_leaves_trained_weights_plain(quantize, tmp_path):
    base = quantize(model_of(), tmp_path / "base")
    trained = {name: each + 0.01 for name, each in model_of().state_dict().items()}
    save_file(trained, tmp_path / "trained.safetensors")
    ckpt("export", tmp_path / "trained.safetensors", tmp_path / "out", "--base", base, "--strict").expect(0)
    assert_plain(tmp_path / "out", trained)


def test_what_was_not_saved_is_filled_with_numbers(fp8, tmp_path):
    trained = {QUERY: torch.randn(128, 128)}
    save_file(trained, source := tmp_path / "trained.safetensors")
    ckpt("export", source, tmp_path / "out", "--base", fp8, "--strict").expect(0)
    assert_plain(tmp_path / "out", by_formula(weights(fp8)) | trained)
    gptq = saved_like_gptq(model_of(), tmp_path / "gptq")
    assert "gptq" in ckpt("export", source, tmp_path / "other", "--base", gptq).expect(2).err


def test_a_head_on_a_quantized_base_keeps_its_codes(fp8, tmp_path):
    trained = {"lm_head.weight": torch.randn(32, 128)}
    save_file(trained, tmp_path / "head.safetensors")
    ckpt("export", tmp_path / "head.safetensors", tmp_path / "out", "--base", fp8, "--strict").expect(0)
    corpus.assert_same_bits(weights(tmp_path / "out"), weights(fp8) | trained)
    assert config_of(tmp_path / "out")["quantization_config"] == BLOCKS


def test_a_stale_config_is_mended(plain, tmp_path):
    change_config(plain, quantization_config=BLOCKS)
    (plain / "quantize_config.json").write_text("{}")
    assert ckpt("export", plain, tmp_path / "out", "--strict", "--json").expect(0).says("no longer says fp8")
    assert_plain(tmp_path / "out", weights(plain))
    assert not (tmp_path / "out/quantize_config.json").exists()


def test_a_plain_base_gives_codes_only_its_side_files(tmp_path):
    source = CASES / "qlora/base"
    release = copy_of("qlora/release", tmp_path / "release")
    (release / "chat_template.jinja").write_text("{{ messages }}")
    ckpt("export", source, tmp_path / "out", "--base", release, "--strict").expect(0)
    corpus.assert_same_bits(weights(tmp_path / "out"), weights(source))
    assert (tmp_path / "out/chat_template.jinja").exists()


@follows
@pytest.mark.parametrize("fault", ["plain config", "scales beside a trained weight"])
def test_codes_that_would_load_wrong_are_dequantized_instead(fault, fp8, plain, tmp_path):
    tensors = weights(fp8)
    if fault == "scales beside a trained weight":
        tensors[QUERY] = torch.randn(128, 128)
        del tensors[f"{QUERY}_scale_inv"]
    save_file(tensors, tmp_path / "run.safetensors")
    command = "export", tmp_path / "run.safetensors", tmp_path / "out", "--base", plain if "config" in fault else fp8
    (problem,) = ckpt(*command, "--json").expect(2).json["error"]["problems"]
    ckpt(*command, *words(re.search(r"with (\S+) for", problem["hint"])[1]), "--strict").expect(0)
    assert_plain(tmp_path / "out", by_formula(tensors))


def test_codes_are_not_written_without_their_scales(fp8, tmp_path):
    refused = ckpt("convert-zero", fp8, tmp_path / "out.safetensors", "--exclude", "*scale_inv", "--json").expect(2)
    assert refused.kinds("error") == ["quantized"]


@pytest.mark.parametrize("flags", [[], ["--exclude", "*scale_inv"]])
def test_load_mismatch_writes_numbers_for_a_plain_model(flags, fp8, plain, tmp_path):
    assert ckpt("load-mismatch", fp8, plain, *flags, "--output", tmp_path / "out", "--json").expect(0).says("fp8-block")
    assert_plain(tmp_path / "out", by_formula(weights(fp8)))


def test_load_mismatch_with_a_quantized_model(fp8, plain, tmp_path):
    ckpt("load-mismatch", plain, fp8, "--output", tmp_path / "out").expect(0)
    assert_plain(tmp_path / "out", weights(plain))
    ckpt("load-mismatch", fp8, fp8, "--output", tmp_path / "same").expect(0)
    corpus.assert_same_bits(weights(tmp_path / "same"), weights(fp8))
    ckpt("load-mismatch", QLORA / "adapter", QLORA / "base").expect(0)
    ckpt("load-mismatch", fp8, fp8, "--exclude", "*scale_inv").expect(1)


def test_a_live_model_is_loaded_with_numbers(fp8):
    model = model_of()
    ckpt_cli.load_into(model, fp8)
    corpus.assert_same_bits(model.state_dict(), by_formula(weights(fp8)))


def test_diff_state_compares_numbers(fp8, plain, tmp_path):
    report = ckpt("diff-state", fp8, plain, "--json").expect(1).json
    assert (report["only_in_a"], report["only_in_b"]) == ([], [])
    ckpt("diff-state", fp8, plain, "--atol", 0.005).expect(0)
    ckpt("export", fp8, tmp_path / "out", "--dequantize").expect(0)
    ckpt("diff-state", fp8, tmp_path / "out").expect(0)
    other = saved_in_fp8(model_of(), tmp_path / "other")
    change_weights(other, lambda tensors: tensors | {f"{QUERY}_scale_inv": 2 * tensors[f"{QUERY}_scale_inv"]})
    assert "q_proj" in ckpt("diff-state", fp8, other).expect(1).out


def test_an_average_is_of_numbers(fp8, plain, tmp_path):
    ckpt("average", plain, fp8, "-o", tmp_path / "out", "--strict").expect(0)
    mean = {name: (each.double() + weights(plain)[name]) / 2 for name, each in by_formula(weights(fp8)).items()}
    assert_plain(tmp_path / "out", {name: each.float() for name, each in mean.items()})


def error_against_training(folder):
    truth = load_file(QLORA / "logits.safetensors")
    return ((loaded(folder)(truth["tokens"]).logits - truth["logits"]).abs().max() / truth["logits"].abs().max()).item()


@pytest.mark.parametrize("source", [["run"], ["adapter", "--base", "base"], ["run", "--base", "base"]], ids=" ".join)
def test_qlora_merges_to_the_model_that_was_trained(source, tmp_path):
    source = [word if word.startswith("--") else QLORA / word for word in source]
    ckpt("export", source[0], tmp_path / "exact", *source[1:], "--dtype", "fp32", "--strict").expect(0)
    assert error_against_training(tmp_path / "exact") < 1e-5
    ckpt("export", source[0], tmp_path / "usual", *source[1:], "--strict").expect(0)
    assert {each.dtype for each in weights(tmp_path / "usual").values()} == {torch.bfloat16}
    assert "quantization_config" not in config_of(tmp_path / "usual")
    assert error_against_training(tmp_path / "usual") < 0.02


def test_the_16_bit_release_is_further_from_what_was_trained(tmp_path):
    done = ckpt("export", QLORA / "run", tmp_path, "--base", QLORA / "release", "--strict", "--json").expect(0)
    assert done.says("only close to")
    assert error_against_training(tmp_path) > 0.05


def test_the_named_16_bit_release_casts_no_doubt(tmp_path):
    run = copy_of("qlora/run", tmp_path / "run")
    settings = run / "adapter_config.json"
    settings.write_text(settings.read_text().replace("someone/release", str(QLORA / "release")))
    ckpt("export", run, tmp_path / "own", "--strict").expect(0)
    ckpt("export", run, tmp_path / "given", "--base", QLORA / "base", "--strict").expect(0)
    corpus.assert_same_bits(weights(tmp_path / "own"), weights(tmp_path / "given"))


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_lora_merges_onto_fp8(model_type, tmp_path):
    fp8 = saved_in_fp8(family_model(model_type), tmp_path / "fp8")
    ckpt("export", fp8, tmp_path / "numbers", "--dequantize").expect(0)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(loaded(tmp_path / "numbers"), config)
    model.save_pretrained(tmp_path / "adapter")
    ckpt("export", tmp_path / "adapter", tmp_path / "out", "--base", fp8, "--dtype", "fp32", "--strict").expect(0)
    torch.testing.assert_close(loaded(tmp_path / "out").state_dict(), model.merge_and_unload().state_dict())
    gptq = saved_like_gptq(family_model(model_type), tmp_path / "gptq")
    assert "gptq" in ckpt("export", tmp_path / "adapter", tmp_path / "other", "--base", gptq).expect(2).err
