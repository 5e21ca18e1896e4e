"""Healthy models whose configs count, tie or omit things in a way of their own."""

import pytest
import torch
import transformers
from hub_names.small import small_model, write_case
from hub_names.sweep import outcome
from safetensors.torch import load_file, save_file

from support.cli import ckpt

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}


def export(folder, *flags, code=0):
    return ckpt("export", folder / "run", folder / "out", "--no-fsync", *flags).expect(code)


def assert_loads_as(live, folder, **arguments):
    found = type(live).from_pretrained(folder / "out", **arguments)
    torch.testing.assert_close(found.state_dict(), live.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "name",
    [
        "DoryForCausalLM",
        "GLPNForDepthEstimation",
        "SeamlessM4Tv2ForSpeechToSpeech",
        "Nemotron3_5TranscribeForConditionalGeneration",
    ],
)
def test_a_model_with_counts_of_its_own_exports_exactly(tmp_path, name):
    write_case(small_model(getattr(transformers, name)), tmp_path)
    assert [outcome(tmp_path, with_base) for with_base in (False, True)] == [("exact", "")] * 2


def test_separate_vocabularies_are_not_taken_for_a_broken_tie(tmp_path):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    tokens = {"vocab_size": 40, "decoder_vocab_size": 30, "pad_token_id": 0, "decoder_start_token_id": 0}
    config = transformers.MarianConfig(share_encoder_decoder_embeddings=False, **sizes, **tokens)
    (live := transformers.MarianMTModel(config)).save_pretrained(tmp_path / "run")
    export(tmp_path, "--strict")
    assert_loads_as(live, tmp_path)
    file = tmp_path / "run/model.safetensors"
    save_file(load_file(file) | {"lm_head.weight": torch.rand(30, 16)}, file)
    assert "their values differ" in export(tmp_path, "--force", code=2).err


def test_a_release_may_lack_what_only_training_reads(tmp_path):
    convolutions = {"conv_dim": [8], "conv_stride": [5], "conv_kernel": [4]}
    live = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**SIZES, **convolutions)).eval()
    state = {name: each for name, each in live.state_dict().items() if "masked_spec_embed" not in name}
    live.save_pretrained(tmp_path / "run", state_dict=state)
    export(tmp_path, "--strict")
    audio = torch.rand(1, 200)
    torch.testing.assert_close(type(live).from_pretrained(tmp_path / "out")(audio).logits, live(audio).logits)


@pytest.mark.parametrize(("argument", "value"), [("add_pooling_layer", False), ("use_mask_token", True)])
def test_the_hint_names_the_argument_that_no_config_records(tmp_path, argument, value):
    live = transformers.ViTModel(transformers.ViTConfig(**SIZES, image_size=16), **{argument: value})
    live.save_pretrained(tmp_path / "run")
    assert f"`{argument}={value}`" in export(tmp_path, code=2).err
    export(tmp_path, "--accept", "config-misfit")
    assert_loads_as(live, tmp_path, **{argument: value})
