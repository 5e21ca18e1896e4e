"""Codes that no loader would get the weights from are not passed on."""

import pytest
import torch
from safetensors.torch import save_file

from support import corpus
from support.cli import ckpt
from support.hub_models import change_config, change_weights, weights
from support.quantized_models import BLOCKS, config_of, copy_of, model_of, saved_in_fp8

QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture
def fp8(tmp_path):
    return saved_in_fp8(model_of(), tmp_path / "fp8")


@pytest.fixture
def nf4(tmp_path):
    return copy_of("qlora/base", tmp_path / "nf4")


@pytest.fixture
def channels(fp8, tmp_path):
    ckpt("export", fp8, tmp_path / "channels", "--quantize", "fp8-channel").expect(0)
    return tmp_path / "channels"


def lose(folder, lost):
    assert lost in weights(folder)
    change_weights(folder, lambda tensors: {name: each for name, each in tensors.items() if name != lost})


def assert_broken(folder, tmp_path):
    assert "q_proj" in ckpt("inspect", folder).expect(1).out
    for output in (tmp_path / "out", tmp_path / "out.safetensors"):
        assert ckpt("export", folder, output, "--json").expect(2).kinds("error") == ["quantized"]
        assert not output.exists()


@pytest.mark.parametrize(
    ("source", "end"),
    [("fp8", ""), ("fp8", "_scale_inv"), ("nf4", ".absmax"), ("nf4", ".quant_state.bitsandbytes__nf4")],
)
def test_a_lost_part_is_damage(source, end, request, tmp_path):
    lose(folder := request.getfixturevalue(source), QUERY + end)
    assert_broken(folder, tmp_path)
    ckpt("export", folder, tmp_path / "rest.safetensors", "--exclude", "*q_proj*").expect(0)


def test_scales_that_are_cut_short_are_damage(nf4, tmp_path):
    change_weights(nf4, lambda tensors: tensors | {f"{QUERY}.absmax": tensors[f"{QUERY}.absmax"][:-1].clone()})
    assert_broken(nf4, tmp_path)


@pytest.mark.parametrize("end", ["_blocks", "_scales"])
def test_half_of_an_mxfp4_weight_is_damage(end, tmp_path):
    model_of().save_pretrained(folder := tmp_path / "mxfp4")
    shapes = {"_blocks": (2, 4, 1, 16), "_scales": (2, 4, 1)}
    codes = {
        f"{weight}{leaf}": torch.ones(shape, dtype=torch.uint8)
        for weight in ("a.q_proj", "b.up_proj")
        for leaf, shape in shapes.items()
    }
    change_weights(folder, lambda tensors: tensors | codes)
    change_config(folder, quantization_config={"quant_method": "mxfp4"})
    ckpt("inspect", folder).expect(0)
    lose(folder, f"a.q_proj{end}")
    assert_broken(folder, tmp_path)


def test_the_config_of_another_form_is_refused(fp8, channels, nf4, tmp_path):
    others = [
        (fp8, config_of(channels)["quantization_config"]),
        (channels, BLOCKS),
        (fp8, BLOCKS | {"weight_block_size": [32, 32]}),
        (nf4, {"quant_method": "bitsandbytes", "load_in_8bit": True}),
    ]
    for folder, quantization in others:
        change_config(folder, quantization_config=quantization)
        assert ckpt("export", folder, tmp_path / "out", "--json").expect(2).kinds("error") == ["config-misfit"]


def test_dequantizing_is_not_offered_without_scales(fp8, tmp_path):
    change_weights(fp8, lambda tensors: {name: each for name, each in tensors.items() if "scale" not in name})
    assert "--dequantize" not in ckpt("export", fp8, tmp_path / "out").expect(2).err


def test_a_base_of_another_form_gives_only_its_side_files(fp8, channels, tmp_path):
    (channels / "chat_template.jinja").write_text("{{ messages }}")
    ckpt("export", fp8, tmp_path / "out", "--base", channels, "--strict").expect(0)
    corpus.assert_same_bits(weights(tmp_path / "out"), weights(fp8))
    assert config_of(tmp_path / "out")["quantization_config"] == BLOCKS
    assert (tmp_path / "out/chat_template.jinja").exists()


def test_a_broken_base_is_not_passed_on(nf4, tmp_path):
    save_file({"lm_head.weight": weights(nf4)["lm_head.weight"] + 1}, head := tmp_path / "head.safetensors")
    lose(nf4, f"{QUERY}.absmax")
    assert str(nf4) in ckpt("export", head, tmp_path / "out", "--base", nf4).expect(2).err
