"""`--quantize` to FP8: the bytes against torch's arithmetic, and the folder against transformers."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ckpt_cli
from ckpt_cli.core.data.decoded import BlockGrid
from ckpt_cli.core.data.encoded import Fp8Codes, Fp8Matrix, Fp8Scales
from ckpt_cli.core.data.pieces import InMemory
from ckpt_cli.core.dtypes import BY_NAME
from ckpt_cli.core.quantization.families import LAYERS
from ckpt_cli.core.stream.reader import Reader
from support import corpus
from support.cli import ckpt
from support.hints import flag_in, follows
from support.hub_models import change_config, change_weights, weights
from support.quantized_models import CASES, by_formula, config_of, family_model, loaded, model_of, saved_in_fp8

FORMS = ["fp8-block", "fp8-channel"]
QUERY = "model.layers.0.self_attn.q_proj.weight"


def by_torch(weight, form):
    """The codes and the scales."""
    block = (128, 128) if form == "fp8-block" else (1, weight.shape[1])
    largest = torch.nn.functional.max_pool2d(weight.float().abs()[None], block, ceil_mode=True)[0]
    scales = torch.where(largest == 0, 1.0, largest / 448)
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: len(weight), : weight.shape[1]]
    return (weight.float() / spread).clamp(-448, 448).to(torch.float8_e4m3fn), scales


def assert_made_of(folder, plain, form):
    """Returns the largest relative error."""
    found, errors = weights(folder), []
    numbers = by_formula(found)
    for name in [name for name, each in found.items() if each.dtype == torch.float8_e4m3fn]:
        scale_name = f"{name}_scale_inv" if form == "fp8-block" else f"{name}_scale"
        wanted = dict(zip((name, scale_name), by_torch(plain[name], form), strict=True))
        corpus.assert_same_bits({each: found[each] for each in wanted}, wanted)
        errors.append(((numbers[name] - plain[name].float()).norm() / plain[name].float().norm()).item())
    return max(errors)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_any_windows_give_torchs_bytes(form, dtype):
    torch.manual_seed(0)
    weight = (torch.randn(300, 200) * torch.rand(300, 1)).to(dtype)
    weight[128:256, :128], weight[5], weight[256:] = 0, -weight[5].abs(), -weight[256:].abs()
    grid = BlockGrid(300, 200, *((128, 128) if form == "fp8-block" else (1, 200)))
    for cuts in ([], [1, 2, 199, 401, 25_599, 25_600, 59_999], [7, 30_003]):
        matrix = Fp8Matrix(InMemory(corpus.raw_bytes(weight), BY_NAME[str(dtype).removeprefix("torch.")]), grid)
        codes, scales = Fp8Codes(matrix), Fp8Scales(matrix)
        with Reader() as reader:
            ranges = list(zip([0, *cuts], [*cuts, codes.numel], strict=True))
            parts = [bytes(reader.read((codes, *each))[0]) for each in reversed(ranges)]
            # The second time, the scales have been forgotten, and are worked out by themselves.
            first, second = (bytes(reader.read((scales, 0, scales.numel))[0]) for _ in range(2))
        assert [b"".join(reversed(parts)), first] == [corpus.raw_bytes(each) for each in by_torch(weight, form)]
        assert second == first


@pytest.mark.parametrize("model_type", LAYERS)
def test_transformers_loads_each_family_in_blocks(model_type, tmp_path):
    """The source has a run's names, with its experts fused."""
    model = family_model(model_type)
    model.save_pretrained(tmp_path / "saved")
    model.config.save_pretrained(tmp_path / "run")
    torch.save(model.state_dict(), tmp_path / "run/pytorch_model.bin")
    report = ckpt("export", tmp_path / "run", tmp_path / "out", "--quantize", "fp8-block", "--strict", "--json")
    error = assert_made_of(tmp_path / "out", weights(tmp_path / "saved"), "fp8-block")
    assert report.expect(0).json["quantization"]["largest_error"] == pytest.approx(error, abs=1e-4)
    assert report.json["parameters"] == model.num_parameters() + sum(
        each.numel() for name, each in model.named_buffers() if name in model.state_dict()
    )
    found = weights(tmp_path / "out")
    skipped = config_of(tmp_path / "out")["quantization_config"]["modules_to_not_convert"]
    for name, tensor in found.items():
        if name.endswith(".weight") and tensor.ndim == 2 and "embed" not in name:
            assert (name.removesuffix(".weight") in skipped) != (tensor.dtype == torch.float8_e4m3fn), name
            assert name.removesuffix(".weight") in skipped or not name.endswith(("gate.weight", "head.weight"))
    change_weights(tmp_path / "saved", lambda _: by_formula(found))
    corpus.assert_same_bits(loaded(tmp_path / "out").state_dict(), loaded(tmp_path / "saved").state_dict())


@pytest.mark.parametrize("form", FORMS)
def test_codes_come_from_the_masters(form, tmp_path):
    run, masters = corpus.source("hf-llama-z3"), corpus.expected("hf-llama-z3")
    done = ckpt("export", run, tmp_path, "--quantize", form, "--accept", "block-size").expect(0)
    error = assert_made_of(tmp_path, masters, form)
    assert f"{error:.2%}" in done.out
    assert not torch.equal(masters[QUERY], masters[QUERY].bfloat16().float())
    assert weights(tmp_path)["model.norm.weight"].dtype == torch.bfloat16
    assert config_of(tmp_path)["dtype"] == "bfloat16"


def test_a_release_with_stacked_experts_is_written_one_by_one(tmp_path):
    model = family_model("qwen3_5_moe")
    model.save_pretrained(release := tmp_path / "release", save_original_format=False)
    model.save_pretrained(tmp_path / "saved")
    ckpt("export", release, tmp_path / "out", "--base", release, "--quantize", "fp8-block", "--strict").expect(0)
    assert_made_of(tmp_path / "out", weights(tmp_path / "saved"), "fp8-block")
    assert weights(tmp_path / "saved").keys() <= weights(tmp_path / "out").keys()


def test_experts_are_split_before_anything_is_rounded(tmp_path):
    family_model("qwen3_moe").save_pretrained(tmp_path / "run", save_original_format=False)
    family_model("qwen3_moe").save_pretrained(tmp_path / "saved")
    ckpt("export", tmp_path / "run", tmp_path / "out", "--quantize", "fp8-channel", "--dtype", "bf16").expect(0)
    assert_made_of(tmp_path / "out", weights(tmp_path / "saved"), "fp8-channel")
    settings = config_of(tmp_path / "out")["quantization_config"]
    assert settings["ignore"] == ["lm_head", "model.layers.0.mlp.gate"]
    (ours,), (theirs,) = (
        each["config_groups"].values()
        for each in (settings, config_of(CASES / "compressed-channel/model")["quantization_config"])
    )
    for part in ("weights", "input_activations"):
        assert ours[part].items() <= theirs[part].items()


@pytest.mark.parametrize("form", FORMS)
def test_the_bytes_are_the_same_for_any_jobs_and_shards(form, tmp_path):
    model_of(dtype=torch.bfloat16, hidden_size=384, intermediate_size=6016).save_pretrained(source := tmp_path / "in")
    reports = [
        ckpt_cli.export(source, tmp_path / str(jobs), quantize=form, jobs=jobs, no_fsync=jobs == 1) for jobs in (1, 5)
    ]
    assert corpus.snapshot(tmp_path / "1") == corpus.snapshot(tmp_path / "5")
    error = assert_made_of(tmp_path / "1", weights(source), form)
    assert [each.quantization.largest_error for each in reports] == [pytest.approx(error, abs=1e-4)] * 2
    ckpt("export", source, tmp_path / "shards", "--quantize", form, "--max-shard-size", "1MB").expect(0)
    corpus.assert_same_bits(weights(tmp_path / "shards"), weights(tmp_path / "1"))
    for jobs in (1, 5):
        ckpt("export", tmp_path / "shards", tmp_path / f"back{jobs}", "--dequantize", "--jobs", jobs).expect(0)
        wanted = {name: each.bfloat16() for name, each in by_formula(weights(tmp_path / "1")).items()}
        corpus.assert_same_bits(weights(tmp_path / f"back{jobs}"), wanted)


@follows
@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        ("llama", {"intermediate_size": 192}),
        ("llama", {"num_key_value_heads": 1}),
        ("qwen3_moe", {"moe_intermediate_size": 64}),
        ("phi3", {"num_key_value_heads": 1}),
    ],
)
def test_sizes_that_blocks_do_not_divide_take_the_other_form(model_type, sizes, tmp_path):
    family_model(model_type, **sizes).save_pretrained(tmp_path / "in")
    command = "export", tmp_path / "in", tmp_path / "out"
    (problem,) = ckpt(*command, "--quantize", "fp8-block", "--json").expect(2).json["error"]["problems"]
    assert problem["kind"] == "block-size"
    ckpt(*command, *flag_in(problem["hint"], "--quantize"), "--strict").expect(0)
    assert_made_of(tmp_path / "out", weights(tmp_path / "in"), "fp8-channel")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
def test_what_is_not_finite_is_not_hidden_in_codes(form, value, tmp_path):
    model = model_of()
    model.state_dict()[QUERY][70, 3] = value
    model.save_pretrained(tmp_path / "in")
    refused = ckpt("export", tmp_path / "in", tmp_path / "out", "--quantize", form, "--json").expect(2)
    assert refused.kinds("error") == ["non-finite"]
    assert not (tmp_path / "out").exists()


def test_what_cannot_be_quantized(tmp_path):
    def kinds(source, out, *flags):
        return (
            ckpt("export", source, tmp_path / out, "--quantize", "fp8-block", *flags, "--json").expect(2).kinds("error")
        )

    model_of().save_pretrained(source := tmp_path / "in")
    assert kinds(source, "out.safetensors") == kinds(source, "out", "--format", "torch") == ["usage"]
    assert kinds(source, "out", "--names", "state-dict") == kinds(source, "out", "--dequantize") == ["usage"]
    save_file(weights(source), tmp_path / "bare.safetensors")
    assert kinds(tmp_path / "bare.safetensors", "out") == ["usage"]
    change_config(source, model_type="novel", architectures=["NovelForCausalLM"])
    assert kinds(source, "out") == ["model-family"]


def test_one_scheme_becomes_another(tmp_path):
    ckpt("export", CASES / "nf4-nested/model", tmp_path, "--quantize", "fp8-channel", "--strict").expect(0)
    assert_made_of(tmp_path, load_file(CASES / "nf4-nested/expected.safetensors"), "fp8-channel")
    assert config_of(tmp_path)["quantization_config"]["quant_method"] == "compressed-tensors"


@pytest.mark.parametrize(("size", "is_kept"), [(1e-3, False), (1, True)])
def test_quantizing_a_merge_again_may_round_its_update_away(size, is_kept, tmp_path):
    model_of(dtype=torch.bfloat16).save_pretrained(plain := tmp_path / "plain")
    fp8 = saved_in_fp8(model_of(dtype=torch.bfloat16), tmp_path / "fp8")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=8 * size)
    peft.get_peft_model(model_of(), config).save_pretrained(adapter := tmp_path / "adapter")
    command = "export", adapter, tmp_path / "again", "--base", fp8, "--quantize", "fp8-block", "--dtype", "bf16"
    if is_kept:
        ckpt(*command, "--strict").expect(0)
    else:
        assert ckpt(*command, "--json").expect(2).kinds("error") == ["update-rounded"]
    # A plain base does not lie on the codes' grid, so its rounding owes nothing to the update.
    ckpt("export", adapter, tmp_path / "sums", "--base", plain, "--dtype", "fp32").expect(0)
    ckpt("export", adapter, tmp_path / "out", "--base", plain, "--quantize", "fp8-block", "--strict").expect(0)
    assert_made_of(tmp_path / "out", weights(tmp_path / "sums"), "fp8-block")
    assert weights(tmp_path / "out")["model.norm.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize("model_type", LAYERS)
def test_transformers_loads_each_family_by_channel(model_type, tmp_path):
    pytest.importorskip("compressed_tensors", reason="scripts/check-quantized installs it")
    family_model(model_type).save_pretrained(saved := tmp_path / "saved")
    ckpt("export", saved, tmp_path / "out", "--quantize", "fp8-channel", "--strict").expect(0)
    change_weights(saved, lambda _: by_formula(weights(tmp_path / "out")))
    plain = transformers.CompressedTensorsConfig(dequantize=True)
    found = loaded(tmp_path / "out", quantization_config=plain)
    corpus.assert_same_bits(found.state_dict(), loaded(saved).state_dict())
