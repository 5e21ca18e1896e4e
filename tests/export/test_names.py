"""Hub names against what transformers itself saves and loads."""

import json
import re
import shutil

import pytest
import torch
import transformers
from hub_names.derive import rule_of
from hub_names.small import small_model, write_case
from safetensors.torch import load_file
from transformers.conversion_mapping import _build_checkpoint_conversion_mapping

import ckpt_cli
from ckpt_cli.core.models.architecture import derived
from ckpt_cli.core.models.hub_names import to_state_dict
from support import corpus
from support.cli import ckpt
from support.hub_models import case, change_config, change_weights, weights

MIXTRAL = "MixtralForCausalLM"
MAPPED = [
    *(MIXTRAL, "Qwen3MoeForCausalLM", "DeepseekV3ForCausalLM", "GPTNeoXForCausalLM", "ViTForImageClassification"),
    *("LlavaForConditionalGeneration", "Gemma3ForConditionalGeneration", "Qwen2VLForConditionalGeneration"),
    *("Ernie4_5_VLMoeForConditionalGeneration", "Kimi_K25ForConditionalGeneration", "Molmo2ForConditionalGeneration"),
    *("VisionEncoderDecoderModel", "DINOv3ConvNextBackbone", "RfDetrForObjectDetection", "Tipsv2Model"),
]


def exported(folder, *flags, source="run"):
    ckpt("convert-zero", folder / source, folder / "out", "--force", "--no-fsync", "--strict", *flags).expect(0)
    return weights(folder / "out")


def test_the_table_is_that_of_the_installed_transformers():
    rules = {key: list(map(rule_of, each)) for key, each in _build_checkpoint_conversion_mapping().items()}
    assert (derived()["transformers"], derived()["rules"]) == (transformers.__version__, json.loads(json.dumps(rules)))


@pytest.mark.parametrize("class_name", MAPPED)
def test_an_export_is_what_save_pretrained_writes(class_name, tmp_path):
    folder = case(class_name, tmp_path)
    saved = weights(folder / "saved")
    assert not saved.keys() <= torch.load(folder / "run/pytorch_model.bin").keys()
    corpus.assert_same_bits(exported(folder), saved)
    corpus.assert_same_bits(exported(folder, "--base", folder / "base"), saved)
    corpus.assert_same_bits(exported(folder, source="saved"), saved)
    for a, b in (("run", "saved"), ("saved", "run")):
        found = ckpt_cli.diff(folder / a, folder / b)
        assert found.equal
        assert "compared as the other side names" in " ".join(found.notes)
        assert ckpt("load-mismatch", folder / a, folder / b, "--json").expect(0).json["loads_strictly"] is False
    assert not ckpt_cli.diff(folder / "run", folder / "base").equal


def test_a_trainer_run_under_zero_3(tmp_path):
    run, truth = corpus.source("hf-mixtral-z3"), corpus.expected("hf-mixtral-z3")
    ckpt("convert-zero", run, tmp_path / "out", "--strict", "--max-shard-size", "8KB").expect(0)
    assert "model.layers.0.block_sparse_moe.experts.1.w3.weight" in weights(tmp_path / "out")
    corpus.assert_same_bits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), truth)
    table = ckpt_cli.open_checkpoint(tmp_path / "out")
    fused = to_state_dict(table, table.model.config)
    assert [each.model.naming for each in (table, fused)] == ["hub", "state-dict"]
    corpus.assert_same_bits({name: torch.tensor(fused.read(name)) for name in fused.tensors}, truth)


def test_which_outputs_get_which_names(tmp_path):
    folder = case(MIXTRAL, tmp_path)
    state, saved = torch.load(folder / "run/pytorch_model.bin"), weights(folder / "saved")
    corpus.assert_same_bits(exported(folder, "--names", "state-dict"), state)
    for name, flags, wanted in (("a", [], state), ("b", ["--names", "HUB"], saved)):
        ckpt("convert-zero", folder / "run", folder / f"{name}.safetensors", *flags).expect(0)
        corpus.assert_same_bits(load_file(folder / f"{name}.safetensors"), wanted)
        ckpt("convert-zero", folder / "run", folder / name, "--format", "torch", *flags).expect(0)
        corpus.assert_same_bits(torch.load(folder / name / "pytorch_model.bin"), wanted)
    (folder / "run/config.json").unlink()
    for names in ("hub", "disk"):
        refused = ckpt("convert-zero", folder / "run", folder / "c", "--names", names, "--json").expect(2)
        assert refused.kinds("error") == ["usage"]
    corpus.assert_same_bits(exported(folder, "--base", folder / "base"), saved)


def test_a_config_without_architectures(tmp_path):
    folder = case("ViTForImageClassification", tmp_path)
    change_config(folder / "run", architectures=None)
    corpus.assert_same_bits(exported(folder), weights(folder / "saved"))


def test_a_part_of_another_type_brings_its_own_rules(tmp_path):
    config = small_model(transformers.LlavaForConditionalGeneration).config
    config.text_config = small_model(transformers.MixtralForCausalLM).config
    config.vision_config = small_model(transformers.Dinov2Model).config
    config.vision_config.use_swiglu_ffn = True
    write_case(transformers.LlavaForConditionalGeneration(config), tmp_path)
    assert any(".w3." in name for name in weights(tmp_path / "saved"))
    corpus.assert_same_bits(exported(tmp_path), weights(tmp_path / "saved"))
    assert ckpt_cli.diff(tmp_path / "run", tmp_path / "saved").equal


def test_a_fused_release_stays_fused(tmp_path):
    folder = case("Qwen3MoeForCausalLM", tmp_path)
    state = torch.load(folder / "run/pytorch_model.bin")
    change_weights(folder / "base", lambda _: {name: each + 1 for name, each in state.items()})
    corpus.assert_same_bits(exported(folder, "--base", folder / "base"), state)


def with_old_prefix(tensors):
    return {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in tensors.items()}


def test_the_bases_prefixes_come_back(tmp_path):
    folder = case("LlavaForConditionalGeneration", tmp_path)
    change_weights(folder / "base", with_old_prefix)
    model = transformers.LlavaForConditionalGeneration.from_pretrained(folder / "base")
    model.load_state_dict(torch.load(folder / "run/pytorch_model.bin"))
    model.save_pretrained(folder / "again")
    wanted = with_old_prefix(weights(folder / "saved"))
    corpus.assert_same_bits(weights(folder / "again"), wanted)
    corpus.assert_same_bits(exported(folder, "--base", folder / "base"), wanted)
    shutil.copy(folder / "again/model.safetensors", folder / "run")  # as Trainer writes it beside a tag
    corpus.assert_same_bits(exported(folder, source="run/pytorch_model.bin"), wanted)
    (folder / "run/model.safetensors").unlink()
    change_weights(folder / "run", with_old_prefix)  # as transformers 4.57 holds it in memory
    corpus.assert_same_bits(exported(folder), wanted)


def test_experts_that_a_release_stores_transposed(tmp_path):
    def transposed(tensors):
        return {name: each.mT if ".experts." in name else each for name, each in tensors.items()}

    folder = case("Qwen3VLMoeForConditionalGeneration", tmp_path)
    corpus.assert_same_bits(exported(folder), weights(folder / "saved"))
    change_weights(folder / "base", transposed)
    corpus.assert_same_bits(exported(folder, "--base", folder / "base"), transposed(weights(folder / "saved")))
    loaded = transformers.Qwen3VLMoeForConditionalGeneration.from_pretrained(folder / "out")
    corpus.assert_same_bits(loaded.state_dict(), torch.load(folder / "run/pytorch_model.bin"))
    ckpt("diff-state", folder / "run", folder / "out").expect(0)


@pytest.mark.parametrize("trained", ["layers.1.", "layers.1.self_attn", ".experts."])
@pytest.mark.parametrize("source", ["run", "saved"])
def test_the_base_fills_only_what_the_checkpoint_lacks_under_either_naming(trained, source, tmp_path):
    folder = case(MIXTRAL, tmp_path)
    wanted = weights(folder / "base") | {k: v for k, v in weights(folder / "saved").items() if trained in k}
    change_weights(folder / source, lambda tensors: {k: v for k, v in tensors.items() if trained in k})
    corpus.assert_same_bits(exported(folder, "--base", folder / "base", source=source), wanted)


def test_a_fused_base_never_replaces_split_experts(tmp_path):
    folder = case(MIXTRAL, tmp_path)
    wanted = weights(folder / "saved")
    untrained = {k: v * (".experts." not in k) for k, v in torch.load(folder / "run/pytorch_model.bin").items()}
    change_weights(folder / "base", lambda _: untrained)
    change_weights(folder / "saved", lambda tensors: {k: v for k, v in tensors.items() if ".experts." in k})
    corpus.assert_same_bits(exported(folder, "--base", folder / "base", source="saved"), wanted)


@pytest.mark.parametrize("model", ["base", "base/config.json"])
@pytest.mark.parametrize("source", ["run", "saved"])
def test_load_mismatch_writes_the_trained_experts(source, model, tmp_path):
    folder = case("Qwen3MoeForCausalLM", tmp_path)
    ckpt("load-mismatch", folder / source, folder / model, "--fill", "--output", folder / "out").expect(0)
    corpus.assert_same_bits(weights(folder / "out"), weights(folder / "saved"))


@pytest.mark.parametrize("lost", ["experts.1.", "experts.0.w3", "experts.3."])
def test_a_lost_expert_is_noticed(lost, tmp_path):
    folder = case(MIXTRAL, tmp_path)
    change_weights(folder / "saved", lambda tensors: {k: v for k, v in tensors.items() if lost not in k})
    for command in ("diff-state", "load-mismatch"):
        ckpt(command, folder / "run", folder / "saved").expect(1)
        ckpt(command, folder / "saved", folder / "run").expect(1)
    ckpt("convert-zero", folder / "saved", folder / "out", "--strict").expect(1)


def test_swapped_halves_are_a_difference(tmp_path):
    folder = case(MIXTRAL, tmp_path)
    swap = {"w1": "w3", "w3": "w1"}
    change_weights(folder / "saved", lambda ts: {re.sub("w[13]", lambda m: swap[m[0]], k): v for k, v in ts.items()})
    changed = ckpt_cli.diff(folder / "run", folder / "saved").changed
    assert {each.name.rpartition(".")[2] for each in changed} == {"gate_up_proj"}


def test_an_operation_that_is_not_implemented_is_refused_by_name(tmp_path):
    folder = case("Inkling2ForCausalLM", tmp_path)
    for flags in ([], ["--base", folder / "base"]):
        error = ckpt("convert-zero", folder / "run", folder / "out", "--json", *flags).expect(2).json["error"]
        assert (error["kind"], "operation Inkling2" in error["message"]) == ("unmapped", True)
    for command in ("diff-state", "load-mismatch"):
        notes = ckpt(command, folder / "run", folder / "saved", "--json").expect(1).json["notes"]
        assert "operation Inkling2" in " ".join(notes)
    ckpt("convert-zero", folder / "run", folder / "out", "--names", "state-dict").expect(0)


def test_a_models_own_prompt_encoder_is_no_adapter(tmp_path):
    folder = case("SamModel", tmp_path)
    corpus.assert_same_bits(exported(folder), weights(folder / "saved"))


def test_quantized_experts_are_not_split(tmp_path):
    folder = case(MIXTRAL, tmp_path)
    change_weights(
        folder / "run", lambda ts: {k: v.to(torch.float8_e4m3fn) if v.ndim == 3 else v for k, v in ts.items()}
    )
    assert ckpt("convert-zero", folder / "run", folder / "out", "--json").expect(2).kinds("error") == ["unmapped"]


def test_remote_code_keeps_its_names(tmp_path):
    folder = case(MIXTRAL, tmp_path)
    change_config(folder / "run", auto_map={"AutoModelForCausalLM": "modeling_mine.MixtralForCausalLM"})
    (folder / "run/modeling_mine.py").write_text("")
    corpus.assert_same_bits(exported(folder), torch.load(folder / "run/pytorch_model.bin"))
    # A run of transformers' own class keeps the `auto_map` of its base, but not the code.
    shutil.move(folder / "run/modeling_mine.py", folder / "base")
    corpus.assert_same_bits(exported(folder, "--base", folder / "base"), weights(folder / "saved"))


def test_a_type_that_the_table_lacks(tmp_path):
    folder = case(MIXTRAL, tmp_path)
    for name in ("run", "base"):
        change_config(folder / name, model_type="mixtral9", architectures=["Mixtral9ForCausalLM"])
    assert ckpt("convert-zero", folder / "run", folder / "a", "--json").kinds("warnings") == ["unknown-model"]
    compared = ckpt("convert-zero", folder / "run", folder / "b", "--base", folder / "base", "--json")
    assert compared.kinds("error") == ["base-differs"]
