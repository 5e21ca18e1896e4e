"""Each of Megatron's families, from saves with expert, tensor and pipeline parallelism, against its forward pass."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import ckpt_cli
from ckpt_cli.core.models.families import settings_record
from support import corpus, trainers
from support.cli import ckpt
from support.megatron_runs import (
    NAMES,
    assert_megatrons_logits,
    base_of,
    config_in,
    exported,
    loaded,
    recorded,
    refused,
    run_of,
)
from support.small_tokenizer import save_small_tokenizer

every_family = pytest.mark.parametrize("case", NAMES)
HEADS = {
    "deepseek-v3": ("model.layers.2.", "model.layers.2.", ("enorm", "hnorm", "eh_proj", "shared_head.norm")),
    "qwen3-next": ("mtp.", "mtp.layers.0.", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")),
}


def live_model(base):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base)).eval()


@every_family
def test_with_the_models_config(case, tmp_path):
    out = exported(run_of(case), tmp_path, "--base", base_of(case, tmp_path))
    assert_megatrons_logits(case, out)
    ckpt("diff-state", run_of(case), out).expect(0)


@every_family
def test_the_runs_settings_give_the_config_and_a_base_only_the_tokenizer(case, tmp_path):
    save_small_tokenizer(tmp_path / "tokenizer")
    out = exported(run_of(case), tmp_path, "--base", tmp_path / "tokenizer")
    assert_megatrons_logits(case, out)
    assert (config_in(out)["bos_token_id"], config_in(out)["eos_token_id"]) == (1, 2)


@every_family
def test_one_file_keeps_the_names_and_can_be_mapped_later(case, tmp_path):
    ckpt("convert-zero", run_of(case), tmp_path / "one.safetensors", "--strict").expect(0)
    assert "decoder.layers.0.self_attention" in " ".join(load_file(tmp_path / "one.safetensors"))
    assert_megatrons_logits(case, exported(tmp_path / "one.safetensors", tmp_path))


@pytest.mark.parametrize("name", ["one.pt", "one.safetensors"])
def test_so_can_an_average(name, tmp_path):
    case = "llama3-centred"
    ckpt("convert-zero", run_of(case), tmp_path / "copy.safetensors").expect(0)
    ckpt("average", run_of(case), tmp_path / "copy.safetensors", "--output", tmp_path / name).expect(0)
    assert_megatrons_logits(case, exported(tmp_path / name, tmp_path, "--base", base_of(case, tmp_path)))


@every_family
def test_a_bases_own_weights_never_reach_the_output(case, tmp_path):
    base = base_of(case, tmp_path)
    live_model(base).save_pretrained(base)
    assert_megatrons_logits(case, exported(run_of(case), tmp_path, "--base", base))


@every_family
def test_a_live_model_takes_the_run(case, tmp_path):
    model, wanted = live_model(base_of(case, tmp_path)), recorded(case)
    ckpt("load-mismatch", run_of(case), tmp_path / "base/config.json").expect(0)
    ckpt_cli.load_into(model, run_of(case))
    torch.testing.assert_close(model(wanted["tokens"]).logits, wanted["logits"], atol=2e-5, rtol=1e-5)


def test_a_live_model_that_would_compute_otherwise_is_refused(tmp_path):
    model = live_model(base_of("qwen3-moe", tmp_path, norm_topk_prob=False))
    with pytest.raises(ckpt_cli.RefusedError, match="norm_topk_prob=true"):
        ckpt_cli.load_into(model, run_of("qwen3-moe"))


@pytest.mark.parametrize(
    ("case", "other"), [("qwen3-moe", "mixtral"), ("mixtral", "gpt-oss"), ("qwen3-next", "qwen2-moe")]
)
def test_another_familys_config_is_refused(case, other, tmp_path):
    assert refused(run_of(case), tmp_path, "--base", base_of(other, tmp_path))["kind"] in (
        "base-differs",
        "config-misfit",
    )


@pytest.mark.parametrize("case", HEADS)
def test_a_prediction_head_gives_megatrons_logits_as_a_server_runs_it(case, tmp_path):
    out, wanted = exported(run_of(case), tmp_path, "--base", base_of(case, tmp_path)), recorded(case)
    model, weights = loaded(out), load_file(out / "model.safetensors")
    around, inside, names = HEADS[case]
    *norms, mixer, last_norm = (weights.pop(f"{around}{name}.weight") for name in names)

    # transformers has no such head, so its layer runs as a model of its own.
    own = {key.replace(inside, "model.layers.0."): each for key, each in weights.items() if key.startswith(inside)}
    embedding = own.pop("model.layers.0.embed_tokens.weight", weights["model.embed_tokens.weight"])
    output = own.pop("model.layers.0.shared_head.head.weight", weights["lm_head.weight"])
    (head := tmp_path / "head").mkdir()
    own |= {"model.norm.weight": last_norm, "model.embed_tokens.weight": embedding, "lm_head.weight": output}
    save_file(own, head / "model.safetensors")
    one_layer = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "layer_types": ["full_attention"]}
    (head / "config.json").write_text(json.dumps(config_in(out) | one_layer))

    inputs = embedding[wanted["tokens"][:, 1:]], model.model(wanted["tokens"]).last_hidden_state[:, :-1]
    offset = case.startswith("qwen")
    normed = [torch.rms_norm(each, (16,), norm + offset, 1e-6) for each, norm in zip(inputs, norms, strict=True)]
    found = loaded(head)(inputs_embeds=torch.cat(normed, -1) @ mixer.T).logits
    torch.testing.assert_close(found, wanted["further_logits"][:, :-1], atol=5e-5, rtol=1e-5)


@pytest.mark.parametrize("case", HEADS)
def test_the_runs_prediction_head_outweighs_the_bases(case, tmp_path):
    base = exported(run_of(case), tmp_path / "first")
    wanted = {name: each.clone() for name, each in load_file(base / "model.safetensors").items()}
    save_file({name: each + 1 for name, each in wanted.items()}, base / "model.safetensors")
    corpus.assert_same_bits(load_file(exported(run_of(case), tmp_path, "--base", base) / "model.safetensors"), wanted)


@pytest.mark.parametrize("is_trained", [True, False])
def test_an_excluded_head_does_not_come_back_from_the_base(is_trained, tmp_path):
    case, run = "qwen3-next", run_of("qwen3-next")
    base = exported(run, tmp_path / "first")
    if not is_trained:
        ckpt("convert-zero", run, run := tmp_path / "headless.pt", "--exclude", "mtp.*").expect(0)
    out = exported(run, tmp_path, "--base", base, "--exclude", "mtp.*")
    assert not [name for name in load_file(out / "model.safetensors") if name.startswith("mtp.")]
    assert_megatrons_logits(case, out)


def test_a_run_without_a_head_gets_the_bases(tmp_path):
    base = exported(run_of("qwen3-next"), tmp_path / "first")
    ckpt("convert-zero", run_of("qwen3-next"), tmp_path / "headless.pt", "--exclude", "mtp.*").expect(0)
    out = exported(tmp_path / "headless.pt", tmp_path, "--base", base)
    corpus.assert_same_bits(load_file(out / "model.safetensors"), load_file(base / "model.safetensors"))


def test_a_slimmed_step_keeps_its_settings(tmp_path):
    run = trainers.copy_of("megatron-dist", tmp_path)
    before = ckpt_cli.open_checkpoint(run / "iter_0000001")
    wanted = settings_record(before)
    ckpt("prune", run, "--keep-last", 1, "--apply").expect(0)
    after = ckpt_cli.open_checkpoint(run / "iter_0000001")
    assert after.is_slimmed
    assert settings_record(after) == wanted != {}


def test_a_language_model_goes_into_the_release_that_also_sees(tmp_path):
    case, base = "qwen3.5-ranks", tmp_path / "release"
    text = config_in(base_of(case, tmp_path))
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 6, "num_heads": 2, "out_hidden_size": 16}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision | {"num_position_embeddings": 4})
    AutoModelForImageTextToText.from_config(config).save_pretrained(base)
    out, wanted = exported(run_of(case), tmp_path, "--base", base), recorded(case)
    model, loading = AutoModelForImageTextToText.from_pretrained(out, output_loading_info=True)
    assert not any(loading.values())
    torch.testing.assert_close(model(wanted["tokens"]).logits, wanted["logits"], atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "flags"), [("model.gguf", ()), ("fp8", ("--quantize", "fp8-channel")), ("half", ("--dtype", "bf16"))]
)
def test_other_outputs_are_as_from_the_folder(name, flags, tmp_path):
    save_small_tokenizer(base := base_of("qwen3-moe", tmp_path))
    folder = exported(run_of("qwen3-moe"), tmp_path, "--base", base)
    ckpt("export", run_of("qwen3-moe"), tmp_path / "direct" / name, "--base", base, *flags).expect(0)
    ckpt("export", folder, tmp_path / "later" / name, *flags).expect(0)
    ckpt("diff-state", tmp_path / "direct" / name, tmp_path / "later" / name).expect(0)


def test_rules_choose_by_the_runs_names(tmp_path):
    whole = load_file(exported(run_of("qwen3-next"), tmp_path / "whole") / "model.safetensors")
    found = load_file(exported(run_of("qwen3-next"), tmp_path, "--exclude", "mtp.*") / "model.safetensors")
    corpus.assert_same_bits(found, {name: each for name, each in whole.items() if not name.startswith("mtp.")})
