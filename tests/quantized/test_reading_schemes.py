"""Each scheme against its own library's dequantization, and what happens to those that are not read."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ckpt_cli
from ckpt_cli.core.quantization.reading import dequantized
from ckpt_cli.core.table.checkpoint import Checkpoint, Tensor
from support import corpus
from support.cli import ckpt
from support.hub_models import change_config, change_weights, weights
from support.quantized_models import (
    BLOCKS,
    CASES,
    by_formula,
    config_of,
    copy_of,
    loaded,
    model_of,
    saved_in_fp8,
    saved_like_gptq,
)

SCHEMES = {
    "nf4-nested": "nf4",
    "nf4-repacked": "nf4",
    "nf4-in-bf16": "nf4",
    "fp4": "fp4",
    "fp4-nested": "fp4",
    "int8": "int8",
    "compressed-channel": "fp8-channel",
    "compressed-block": "fp8-block",
}
QUERY = "model.layers.0.self_attn.q_proj.weight"


def error_of(*args):
    (problem,) = ckpt(*args, "--json").expect(2).json["error"]["problems"]
    return problem["kind"], problem["message"]


def assert_any_part_reads_alike(folder):
    """The engine's windows begin and end anywhere."""
    table, random = dequantized(ckpt_cli.open_checkpoint(folder)), np.random.default_rng(0)
    for name, tensor in table.tensors.items():
        if tensor.decoded_from is not None:
            whole = table.read(name).ravel()
            for start, stop in np.sort(random.integers(0, tensor.numel, (6, 2))).tolist():
                part = Tensor((stop - start,), tensor.data.slice(start, stop))
                found = Checkpoint(table.location, table.layout, {name: part}).read(name)
                assert found.tobytes() == whole[start:stop].tobytes()


@pytest.mark.parametrize("case", SCHEMES)
def test_equals_the_librarys_dequantization(case, tmp_path):
    source, expected = CASES / case / "model", load_file(CASES / case / "expected.safetensors")
    if SCHEMES[case] == "fp4":
        # For rows shorter than a block, bitsandbytes takes a kernel that has -0 where its table and the other have 0.
        expected[QUERY.replace("q_proj", "o_proj")] += 0.0
    dtype = str(expected[QUERY].dtype)
    ckpt("export", source, tmp_path, "--dequantize", "--dtype", dtype, "--strict").expect(0)
    corpus.assert_same_bits({name: weights(tmp_path)[name] for name in expected}, expected)
    assert "quantization_config" not in config_of(tmp_path)
    assert torch.equal(loaded(tmp_path).state_dict()[QUERY], expected[QUERY].float())
    assert_any_part_reads_alike(source)


@pytest.mark.parametrize(("case", "scheme"), SCHEMES.items())
def test_without_the_flag_every_bit_is_kept(case, scheme, tmp_path):
    source = CASES / case / "model"
    done = ckpt("export", source, tmp_path, "--strict").expect(0)
    assert f"7 weights in {scheme}" in " ".join(done.out.split())
    corpus.assert_same_bits(weights(tmp_path), weights(source))
    assert config_of(source).items() <= config_of(tmp_path).items()


@pytest.mark.parametrize(("case", "scheme"), SCHEMES.items())
def test_inspect_shows_one_tensor_and_its_numbers(case, scheme):
    expected = load_file(CASES / case / "expected.safetensors")
    report = ckpt("inspect", CASES / case / "model", "--stats", "--verify", "--json").expect(0).json
    found = {each["name"]: each for each in report["tensors"]}
    assert not [name for name in found if "absmax" in name or "scale" in name or "SCB" in name]
    for name, tensor in expected.items():
        assert (found[name]["shape"], found[name]["quantization"]) == (list(tensor.shape), scheme)
        assert found[name]["stats"]["std"] == pytest.approx(tensor.double().std().item(), rel=1e-3)
    assert report["parameters"] == sum(np.prod(each["shape"]) for name, each in found.items() if "format" not in name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_fp8_blocks_equal_transformers(model_type, dtype, tmp_path):
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 128}
    source = saved_in_fp8(model_of(model_type, dtype, **experts), tmp_path / "fp8")
    ckpt("export", source, tmp_path / "plain", "--dequantize", "--strict").expect(0)
    corpus.assert_same_bits(loaded(tmp_path / "plain", "auto").state_dict(), loaded(source, dtype).state_dict())
    ckpt("export", source, tmp_path / "kept", "--strict").expect(0)
    corpus.assert_same_bits(weights(tmp_path / "kept"), weights(source))


def test_mxfp4_equals_transformers(tmp_path):
    """transformers needs a GPU to write MXFP4, so the codes are random. Every pattern of bits is a valid one."""

    def packed(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(100, 140, (experts, outputs, inputs // 32), dtype=torch.uint8)
        return tensors

    source = tmp_path / "mxfp4"
    sizes = {"num_local_experts": 3, "num_experts_per_tok": 1, "intermediate_size": 96}
    model_of("gpt_oss", torch.bfloat16, **sizes).save_pretrained(source)
    change_weights(source, packed)
    change_config(source, quantization_config={"quant_method": "mxfp4"})
    wanted = transformers.AutoModelForCausalLM.from_pretrained(
        source, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    ckpt("export", source, tmp_path / "plain", "--dequantize", "--strict").expect(0)
    corpus.assert_same_bits(loaded(tmp_path / "plain", "auto").state_dict(), wanted.state_dict())
    assert_any_part_reads_alike(source)
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=experts, init_lora_weights=False)
    model = peft.get_peft_model(loaded(tmp_path / "plain"), config)
    model.save_pretrained(tmp_path / "adapter")
    ckpt("export", tmp_path / "adapter", tmp_path / "merged", "--base", source, "--dtype", "fp32").expect(0)
    torch.testing.assert_close(loaded(tmp_path / "merged").state_dict(), model.merge_and_unload().state_dict())
    ckpt("export", source, tmp_path / "kept", "--strict").expect(0)
    corpus.assert_same_bits(weights(tmp_path / "kept"), weights(source))


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu])
def test_ragged_blocks_take_their_size_from_the_config(scale_dtype, tmp_path):
    """The scales lie in another shard."""
    codes, scales = (50 * torch.randn(192, 320)).to(torch.float8_e4m3fn), torch.rand(2, 3).to(scale_dtype)
    shards = {"a.weight": codes, "a.weight_scale_inv": scales}
    source, homes = tmp_path / "fp8", {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate(shards, 1)}
    source.mkdir()
    for name, tensor in shards.items():
        save_file({name: tensor}, source / homes[name])
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    command = "convert-zero", source, tmp_path / "out.safetensors", "--dequantize"
    assert "no config.json gives the size" in error_of(*command)[1]
    (source / "config.json").write_text(json.dumps({"quantization_config": BLOCKS | {"weight_block_size": [64, 64]}}))
    assert "the config's block size gives" in error_of(*command)[1]
    (source / "config.json").write_text(json.dumps({"quantization_config": BLOCKS}))
    ckpt(*command).expect(0)
    wanted = by_formula(shards | {"a.weight_scale_inv": scales.float()})
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), wanted)


def test_stacked_experts_and_a_scale_for_the_whole_tensor(tmp_path):
    up, down, dense = ((50 * torch.randn(shape)).to(torch.float8_e4m3fn) for shape in [(2, 256, 128)] * 2 + [(3, 5)])
    scales = {"e.up_scale_inv": torch.rand(2, 2, 1), "e.down_scale": torch.rand(2), "d.weight_scale": torch.rand(())}
    tensors = {"e.up": up, "e.down": down, "d.weight": dense, "d.input_scale": torch.rand(())}
    save_file(tensors | scales, tmp_path / "fp8.safetensors")
    ckpt("convert-zero", tmp_path / "fp8.safetensors", tmp_path / "out.safetensors", "--dequantize").expect(0)
    wanted = {
        "e.up": up.float() * scales["e.up_scale_inv"].repeat_interleave(128, 1),
        "e.down": down.float() * scales["e.down_scale"][:, None, None],
        "d.weight": dense.float() * scales["d.weight_scale"],
    }
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), wanted)


def test_gptq_passes_through_and_is_refused_by_name(tmp_path):
    plain, out = tmp_path / "plain", tmp_path / "out"
    model_of().save_pretrained(plain)
    source = saved_like_gptq(model_of(), tmp_path / "gptq")
    for command in (
        ("export", source, out, "--dequantize"),
        ("diff-state", source, plain),
        ("diff-state", source, source, "--atol", 1),
    ):
        kind, message = error_of(*command)
        assert (kind, "gptq" in message) == ("quantized", True)
    assert "gptq" in ckpt("average", source, source, "-o", out).expect(2).err
    report = ckpt("inspect", source, "--stats", "--json").expect(0)
    assert report.says("gptq")
    assert all(each["stats"] is None for each in report.json["tensors"] if each["name"].endswith("qweight"))
    ckpt("export", source, out, "--strict").expect(0)
    corpus.assert_same_bits(weights(out), weights(source))
    assert config_of(out)["quantization_config"] == config_of(source)["quantization_config"]
    ckpt("diff-state", source, out).expect(0)


@pytest.mark.parametrize(
    ("case", "change", "words"),
    [
        ("fp4", {f"{QUERY}.absmax": torch.ones(3)}, "its absmax"),
        ("fp4", {f"{QUERY}.quant_state.bitsandbytes__fp4": torch.ones(9, dtype=torch.uint8)}, "its quant_state"),
        ("int8", {QUERY.replace("weight", "SCB"): torch.ones(3)}, "its scales are"),
        ("int8", {QUERY: torch.ones(32, 64).to(torch.float8_e4m3fn)}, "not read"),
        ("int8", {"lm_head.weight": torch.ones(32, 64, dtype=torch.int8)}, "codes without their scales"),
    ],
)
def test_parts_that_do_not_fit_together(case, change, words, tmp_path):
    source = copy_of(f"{case}/model", tmp_path / "source")
    change_weights(source, lambda tensors: tensors | change)
    kind, message = error_of("export", source, tmp_path / "out", "--dequantize")
    assert (kind, words in message) == ("quantized", True), message


def test_transposed_layers_are_not_read(tmp_path):
    """bitsandbytes replaces GPT-2's `Conv1D` with a linear layer. A square one would not show that by its shape."""
    source = copy_of("int8/model", tmp_path / "source")
    change_weights(source, lambda tensors: {name.replace("o_proj", "c_proj"): each for name, each in tensors.items()})
    change_config(source, model_type="gpt2")
    assert "Conv1D" in error_of("export", source, tmp_path / "out", "--dequantize")[1]


def test_rotated_weights_are_not_read(tmp_path):
    source = copy_of("compressed-channel/model", tmp_path / "source")
    rotated = config_of(source)["quantization_config"] | {"transform_config": {"config_groups": {"u": {}}}}
    change_config(source, quantization_config=rotated)
    assert "transform_config" in error_of("export", source, tmp_path / "out", "--dequantize")[1]


def test_nan_among_the_codes_is_damage(tmp_path):
    def with_nan(tensors):
        tensors[QUERY].view(torch.uint8)[3, 5] = 0x7F
        return tensors

    source = saved_in_fp8(model_of(), tmp_path / "fp8")
    change_weights(source, with_nan)
    assert ckpt("inspect", source, "--verify", "--json").expect(1).kinds("problems") == ["non-finite"]
    assert error_of("export", source, tmp_path / "out", "--dequantize")[0] == "non-finite"
