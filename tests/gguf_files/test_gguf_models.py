"""Whole models as GGUF, judged by the gguf package and by transformers' loader. scripts/check-gguf runs llama.cpp."""

import json
import shutil
from dataclasses import fields
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from ckpt_cli.core.data.ggml import Q8Blocks, as_q8_0
from ckpt_cli.core.data.pieces import InMemory
from ckpt_cli.core.dtypes import FLOAT32
from ckpt_cli.core.gguf.families import FAMILIES
from ckpt_cli.core.gguf.text_model import SIZES
from ckpt_cli.core.models.families.decoders import USUAL
from ckpt_cli.core.stream.engine import read_checked
from support import corpus
from support.cli import ckpt, ckpt_process
from support.gguf_models import MODELS, edit, export, read, save, save_adapter
from support.hints import AWKWARD, follows, pasted, words
from support.refusals import edit_json, edit_weights
from support.small_tokenizer import save_small_tokenizer

Type = gguf.GGMLQuantizationType


@pytest.mark.parametrize("name", ["llama", "smollm", "qwen2", "qwen3", "qwen3-moe", "phi3", "gemma2", "gemma3"])
def test_transformers_loads_the_same_weights(name):
    # Its loader takes these from its own defaults, whatever the file says.
    sizes = {"qwen3": {"head_dim": 128}, "qwen3-moe": {"moe_intermediate_size": 768}}
    model = save(name, "model", **sizes.get(name, {}))
    edit_json("model/tokenizer_config.json", pad_token="</s>")
    assert export("model", "model.gguf", "--strict").expect(0).json["format"] == "gguf"
    Path("alone").mkdir()
    shutil.move("model.gguf", "alone")
    loaded = transformers.AutoModelForCausalLM.from_pretrained("alone", gguf_file="model.gguf").state_dict()
    # Gemma's norms have had 1 added and taken away again.
    torch.testing.assert_close(loaded, model.state_dict(), rtol=0, atol=2e-7 if "gemma" in name else 0)


@pytest.mark.parametrize("name", MODELS)
def test_each_family_has_the_names_of_its_architecture_and_equals_its_source(name):
    save(name, "model")
    export("model", "model.gguf", "--strict").expect(0)
    metadata, tensors = read()
    architecture = next(key for key, each in gguf.MODEL_ARCH_NAMES.items() if each == metadata["general.architecture"])
    known = {
        gguf.TENSOR_NAMES[kind].format(bid=layer) for kind in gguf.MODEL_TENSORS[architecture] for layer in range(6)
    }
    assert {each.rpartition(".")[0] for each in tensors} <= known
    assert ckpt("diff-state", "model", "model.gguf", "--json").expect(0).json["compared"] >= len(tensors)


def test_mixtrals_experts_are_stacked_in_numeric_order():
    experts = save("mixtral", "model").model.layers[1].mlp.experts
    export().expect(0)
    metadata, tensors = read()
    assert (metadata["llama.expert_count"], metadata["llama.expert_used_count"]) == (12, 3)
    wanted = dict(zip(("gate", "up"), experts.gate_up_proj.chunk(2, 1), strict=True), down=experts.down_proj)
    for part, weight in wanted.items():
        assert np.array_equal(tensors[f"blk.1.ffn_{part}_exps.weight"].data, weight.detach())


@pytest.mark.parametrize("is_old", [False, True])
def test_llama3s_divisors_give_transformers_frequencies(is_old):
    model = save("llama3", "model")
    if is_old:
        edit("model/config.json", lambda old: old.update(rope_scaling=old.pop("rope_parameters")))
        edit("model/config.json", lambda old: old.update(rope_theta=old["rope_scaling"].pop("rope_theta")))
    export().expect(0)
    metadata, tensors = read()
    plain = metadata["llama.rope.freq_base"] ** -(np.arange(0, 16, 2) / 16)
    np.testing.assert_allclose(plain / tensors["rope_freqs.weight"].data, model.model.rotary_emb.inv_freq, rtol=1e-6)
    assert len(set(tensors["rope_freqs.weight"].data)) > 2


@pytest.mark.parametrize(
    ("flags", "kind", "file_type"),
    [(["--dtype", "bf16"], Type.BF16, 32), (["--dtype", "fp16"], Type.F16, 1), (["--quantize", "Q8_0"], Type.Q8_0, 7)],
)
def test_types_have_the_bytes_of_the_packages_quantizer(flags, kind, file_type):
    save("mixtral", "model", intermediate_size=40)
    export("model", "exact.gguf").expect(0)
    result = export("model", "model.gguf", *flags).expect(0)
    (metadata, tensors), exact = read(), read("exact.gguf")[1]
    assert metadata["general.file_type"] == file_type
    assert list(tensors) == list(exact)
    for name, tensor in tensors.items():
        wanted = Type.F32 if "norm" in name or "gate_inp" in name else kind
        if kind is Type.Q8_0 and "down" in name:
            wanted = Type.F16
            assert result.says("multiple of 32")
        assert tensor.tensor_type == wanted, name
        assert tensor.data.tobytes() == gguf.quantize(np.array(exact[name].data), wanted).tobytes(), name
    ckpt("diff-state", "model", "model.gguf").expect(1)
    ckpt("diff-state", "model.gguf", "model", "--allow-rounding").expect(0)


def test_q8_0_of_ties_zeros_and_any_range():
    rng = np.random.default_rng(0)
    halves = np.tile(np.arange(-127, 129, dtype=np.float32).reshape(-1, 32) - 0.5, (3, 1))
    halves[8:16], halves[16:] = np.nextafter(halves[8:16], 0), np.nextafter(halves[16:], 200)
    halves[:, 0] = 127
    wide = rng.standard_normal((40_000, 32)) * 10.0 ** rng.uniform(-30, 5, (40_000, 1))
    values = np.concatenate([halves, np.zeros((1, 32)), np.full((1, 32), 1e-38), wide]).astype(np.float32)
    with np.errstate(all="ignore"):  # the least scale has no inverse
        source, wanted = InMemory(values.tobytes(), FLOAT32), gguf.quantize(values, Type.Q8_0)
    assert read_checked(Q8Blocks(source)) == wanted.tobytes()
    for start, stop in [(0, 1), (1, 2), (33, 35), (40, 700), (68, 102)]:
        assert read_checked(Q8Blocks(source).slice(start, stop)) == wanted.tobytes()[start:stop]
        numbers = gguf.dequantize(wanted[:30], Type.Q8_0).ravel()[start:stop]
        assert read_checked(as_q8_0(source).slice(start, stop)) == numbers.tobytes()


def test_the_bytes_are_the_same_over_many_windows_threads_and_a_sync():
    save("llama", "model", vocab_size=30_011)
    ckpt("export", "model", "a.gguf", "--quantize", "q8_0", "--jobs", 3).expect(0)
    export("model", "b.gguf", "--quantize", "q8_0", "--jobs", 1).expect(0)
    assert Path("a.gguf").read_bytes() == Path("b.gguf").read_bytes()


@pytest.mark.parametrize(("value", "kind"), [(float("nan"), "non-finite"), (-np.inf, "non-finite"), (9e6, "overflow")])
@pytest.mark.parametrize("flags", [("--quantize", "q8_0"), ("--dtype", "fp16")])
def test_values_that_the_type_cannot_hold_are_refused(value, kind, flags):
    model = save("llama", "model")
    model.model.layers[1].self_attn.k_proj.weight.data[5, 40] = value
    model.save_pretrained("model")
    result = export("model", "model.gguf", *flags).expect(2)
    assert result.kinds("error") == [kind]
    assert "blk.1.attn_k.weight (" in result.json["error"]["message"]
    assert not list(Path().glob("*.gguf*"))


def stored_run(case):
    run = corpus.copy_of(case, Path())
    base = corpus.CORPUS / case / "base"
    if base.exists():
        save_small_tokenizer(shutil.copytree(base, "base"))
        return run, ["--base", "base"]
    for config in list(run.rglob("config.json")):
        save_small_tokenizer(config.parent)
    return run, []


@pytest.mark.parametrize(
    "case",
    [
        *("hf-llama-z2", "hf-llama-z3", "hf-v4-llama-z3", "hf-mixtral-z3"),
        *("trainers/verl-fsdp2", "trainers/megatron-dist-llama", "trainers/torchtitan-llama"),
    ],
)
def test_training_shards_give_the_file_that_their_folder_gives(case):
    run, flags = stored_run(case)
    export(run, "direct.gguf", "--dtype", "fp32", *flags).expect(0)
    export(run, "folder", "--dtype", "fp32", *flags).expect(0)
    export("folder", "later.gguf").expect(0)
    assert Path("direct.gguf").read_bytes() == Path("later.gguf").read_bytes()
    ckpt("diff-state", run, "direct.gguf", "--allow-rounding").expect(0)


def test_the_default_type_is_the_runs_and_norms_keep_their_masters():
    run, _ = stored_run("hf-llama-z3")
    assert export(run).expect(0).json["dtype"] == "bfloat16"
    tensors, masters = read()[1], corpus.expected("hf-llama-z3")
    assert tensors["output.weight"].data.tobytes() == bytes(corpus.raw_bytes(masters["lm_head.weight"].bfloat16()))
    assert np.array_equal(tensors["output_norm.weight"].data, masters["model.norm.weight"])


def test_every_step_and_an_average():
    run, _ = stored_run("hf-llama-z3")

    def states(*flags):
        return {each["state"] for each in export(run, "out/{step}.gguf", "--all-tags", *flags).json["outputs"]}

    assert [states(), states(), states("--quantize", "q8_0")] == [{"written"}, {"up-to-date"}, {"failed"}]
    ckpt("average", run, "--last", 2, "-o", "mean.gguf").expect(0)
    ckpt("average", run, "--last", 2, "-o", "mean.safetensors").expect(0)
    ckpt("diff-state", "mean.safetensors", "mean.gguf").expect(0)
    ckpt("diff-state", run, "out/5.gguf", "--allow-rounding").expect(1)


def test_a_merge_is_quantized_from_its_unrounded_sums():
    model = save("llama", "base").bfloat16()
    model.save_pretrained("base")
    save_adapter(model.float(), "adapter")
    export("adapter", "merged", "--base", "base", "--dtype", "fp32").expect(0)
    export("merged", "later.gguf", "--quantize", "q8_0").expect(0)
    assert export("adapter", "direct.gguf", "--base", "base", "--quantize", "q8_0").expect(0).json["dtype"] == "q8_0"
    assert Path("direct.gguf").read_bytes() == Path("later.gguf").read_bytes()
    assert export("adapter", "own.gguf", "--base", "base").expect(0).json["dtype"] == "bfloat16"
    assert ckpt("convert-zero", "adapter", "x.gguf", "--base", "base", "--json").expect(2).json["error"]
    ckpt("diff-state", "adapter", "own.gguf", "--allow-rounding").expect(1)  # it names no base
    edit_json("adapter/adapter_config.json", base_model_name_or_path=str(Path("base").absolute()))
    export("base", "base.gguf").expect(0)
    for name, code in (("direct", 0), ("own", 0), ("base", 1)):
        ckpt("diff-state", "adapter", f"{name}.gguf", "--allow-rounding").expect(code)


def test_a_qlora_run_is_merged_onto_the_numbers_of_its_base():
    shutil.copytree(corpus.CORPUS / "quantized/qlora", "case")
    save_small_tokenizer("case/base")
    for out in ("direct.gguf", "folder"):
        export("case/adapter", out, "--base", "case/base", "--dtype", "fp32").expect(0)
    ckpt("diff-state", "folder", "direct.gguf").expect(0)
    export("case/base", "base.gguf", "--dtype", "fp32").expect(0)
    ckpt("diff-state", "case/base", "base.gguf", "--ignore-dtype").expect(0)


@pytest.mark.parametrize(
    ("name", "settings", "word"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 8}}, "beta_fast"),
        ("qwen2", {"rope_scaling": {"rope_type": "llama3"}}, "llama3"),
        ("mistral", {"sliding_window": 16}, "sliding_window"),
        ("phi3", {"sliding_window": 16}, "sliding_window"),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 9, "layer_types": None, "max_window_layers": 1}, "9"),
        ("qwen3-moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping"),
        ("gemma2", {"layer_types": ["full_attention"] * 2}, "layer_types"),
        ("gemma3", {"query_pre_attn_scalar": 16}, "query_pre_attn_scalar"),
        ("gemma3", {"layer_types": None, "sliding_window_pattern": 3}, "layer_types"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ],
)
def test_a_setting_that_llama_cpp_ignores_is_refused(name, settings, word):
    save(name, "model")
    edit_json("model/config.json", **settings)
    result = export().expect(2)
    assert result.kinds("error") == ["setting-ignored"]
    assert word in result.json["error"]["message"]
    assert not Path("model.gguf").exists()


def test_a_window_is_refused_only_where_it_acts_and_then_bounds_the_context():
    save("qwen2", "qwen")
    edit_json("qwen/config.json", sliding_window=16, max_window_layers=1, layer_types=None)
    export("qwen", "qwen.gguf", "--strict").expect(0)
    save("mistral", "model", sliding_window=256)
    export("model", "whole.gguf", "--strict").expect(0)
    edit_json("model/config.json", sliding_window=16)
    export("model", "model.gguf", "--accept", "setting-ignored").expect(0)
    assert read()[0]["llama.context_length"] == 16
    hinted = export("model", "short.gguf").expect(2).json["error"]["hint"].split("`")[1]
    export("model", "short.gguf", "--strict", *hinted.split()).expect(0)
    assert Path("short.gguf").read_bytes() == Path("model.gguf").read_bytes()


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.title)
def test_every_setting_of_transformers_is_accounted_for_and_has_its_default(family):
    for_training = {
        "initializer_range",
        "attention_dropout",
        "resid_pdrop",
        "embd_pdrop",
        "pretraining_tp",
        "use_cache",
    }
    for_training |= {"output_router_logits", "router_aux_loss_coef", "router_jitter_noise"}
    elsewhere = {"rope_parameters", "layer_types", "tie_word_embeddings", "num_experts"}
    elsewhere |= {"bos_token_id", "eos_token_id", "pad_token_id"}
    if family.architecture == "gemma3":  # transformers' Gemma 3 never applies it
        elsewhere.add("attn_logit_softcapping")
    config = transformers.AutoConfig.for_model(family.decoder_type.model_type)
    biases = {weight.bias for weight in family.decoder_type.layer}
    defaults = {**USUAL, **family.decoder_type.defaults, **family.defaults}
    known = {*SIZES.values(), *defaults, *family.fixed, *family.keys.values(), *biases}
    own = {each.name: each.default for each in fields(config)}
    common = {each.name for each in fields(transformers.PreTrainedConfig)}
    assert own.keys() - common - known - for_training - elsewhere == set()
    assert {key: value for key, value in defaults.items() if own.get(key, value) != value} == {}
    assert defaults["rope_theta"] == config.rope_parameters.get("full_attention", config.rope_parameters)["rope_theta"]
    assert defaults.get("tie_word_embeddings", False) == config.tie_word_embeddings


@pytest.mark.parametrize(
    ("name", "change", "kind"),
    [
        ("llama", lambda state: {key: each for key, each in state.items() if "1.mlp.up" not in key}, "misfit"),
        ("llama", lambda state: state | {"model.layers.0.mlp.up_proj.bias": torch.ones(96)}, "misfit"),
        ("llama", lambda state: state | {"model.norm.weight": torch.ones(64, dtype=torch.int32)}, "dtype"),
        ("gemma2", lambda state: state | {"lm_head.weight": torch.ones(704, 64)}, "unmapped"),
    ],
)
def test_weights_that_do_not_fit_cannot_be_accepted(name, change, kind):
    save(name, "model")
    edit_weights("model/model.safetensors", change)
    result = export("model", "model.gguf", "--accept", "config-misfit,setting-ignored").expect(2)
    assert result.kinds("error") == ["base-differs" if kind == "misfit" else kind]


def test_a_tied_head_is_left_out_only_if_all_of_it_is_the_embedding():
    state = {name: each.clone() for name, each in save("smollm", "model").state_dict().items()}
    save_file(state, "model/model.safetensors")
    export().expect(0)
    assert "output.weight" not in read()[1]
    state["lm_head.weight"][300, 5] += 1
    save_file(state, "model/model.safetensors")
    ckpt("diff-state", "model", "model.gguf").expect(1)
    if export("model", "other.gguf").code == 0:
        assert np.array_equal(read("other.gguf")[1]["output.weight"].data, state["lm_head.weight"])


@follows
def test_another_family_gets_the_commands_for_the_longer_way():
    shutil.copytree(corpus.source("hf-gpt2-tied-z2"), AWKWARD)
    error = export(AWKWARD, "my model.gguf").expect(2).json["error"]
    assert (error["kind"], "'gpt2'" in error["message"]) == ("model-family", True)
    pasted(error["hint"]).expect(0)
    assert words(error["hint"].split("`")[3])[2:] == ["my model", "--outfile", "my model.gguf"]
    assert json.loads(Path("my model/config.json").read_text())["model_type"] == "gpt2"


@follows
def test_k_quants_get_the_command_of_llama_quantize():
    save("llama", "model")
    hint = export("model", "my model.gguf", "--quantize", "q4_k_m").expect(2).json["error"]["hint"]
    assert words(hint.split("`")[1]) == ["llama-quantize", "my model.gguf", "my model-Q4_K_M.gguf", "Q4_K_M"]
    export("model", "my model.gguf").expect(0)
    assert read("my model.gguf")[0]["general.file_type"] == 0


@pytest.mark.parametrize(
    "arguments",
    [
        ("out", "--quantize", "q8_0"),
        ("out", "--format", "gguf"),
        ("out.gguf", "--format", "safetensors"),
        ("out.gguf", "--format", "gguf-lora", "--quantize", "q8_0"),
        ("out.gguf", "--quantize", "q9"),
        ("out.gguf", "--names", "hub"),
        ("out.gguf", "--tied", "copy"),
        ("out.gguf", "--side-file", "*.md"),
    ],
)
def test_flags_that_cannot_take_effect(arguments):
    assert export(corpus.source("hf-llama-z3"), *arguments).expect(2).kinds("error") == ["usage"]


def test_a_config_and_a_language_model_are_needed():
    assert export(corpus.source("z2-bf16-w3")).expect(2).kinds("error") == ["no-base"]
    transformers.LlamaForSequenceClassification(save("llama", "model").config).save_pretrained("model")
    assert export().expect(2).kinds("error") == ["model-family"]


def test_it_needs_no_torch_and_other_commands_do_not_import_it():
    run, _ = stored_run("hf-llama-z3")
    prelude = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    modules = set(ckpt_process("export", run, "model.gguf", prelude=prelude).expect(0).err.split())
    assert "gguf" in modules
    assert not modules & {"torch", "transformers", "tokenizers"}
    assert "gguf" not in ckpt_process("export", run, "folder", prelude=prelude).expect(0).err.split()
