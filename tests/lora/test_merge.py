"""`--merge-lora`, judged by the logits of the model with its adapter unmerged."""

import copy
import json
import shutil

import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import ckpt_cli
from support import corpus
from support.cli import ckpt
from support.lora_models import TOKENS, adapted, built, gpt2, llama, logits_of, randomized, save_adapter, saved

WEIGHTS = "adapter_model.safetensors"
RUNS = corpus.CORPUS / "lora"
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
IMAGES = torch.linspace(-1, 1, 192).view(1, 3, 8, 8).sin()


def merge(source, out, *flags):
    return ckpt("convert-zero", source, out, "--merge-lora", "--json", *flags)


def loaded(folder):
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    model, info = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model.eval()


def assert_same_model(folder, wanted, inputs=TOKENS):
    torch.testing.assert_close(logits_of(loaded(folder), inputs), wanted, rtol=0, atol=2e-5 * wanted.abs().max().item())


def edit_config(folder, name="adapter_config.json", **settings):
    config = json.loads((folder / name).read_text()) | settings
    (folder / name).write_text(json.dumps({key: each for key, each in config.items() if each is not ...}))


def tied():
    return llama(tie_word_embeddings=True)


def biased():
    return llama(attention_bias=True, mlp_bias=True)


def qwen3_moe(width=12):
    return built("qwen3_moe", num_experts=3, num_experts_per_tok=2, moe_intermediate_size=width, head_dim=8)


def gpt_oss():
    """Its experts are stored with their inputs first, and its `down_proj` is square."""
    return built("gpt_oss", num_local_experts=3, num_experts_per_tok=2, intermediate_size=16, head_dim=8)


def bert():
    return built("bert", transformers.AutoModelForMaskedLM)


def mamba():
    return built("mamba", sizes={"vocab_size": 24, "hidden_size": 8, "state_size": 4, "num_hidden_layers": 1})


def modernbert():
    return built("modernbert", transformers.AutoModelForMaskedLM, cls_token_id=1, sep_token_id=2)


def resnet():
    sizes = {"embedding_size": 4, "hidden_sizes": [4, 6], "depths": [1, 1], "layer_type": "basic"}
    return built("resnet", transformers.AutoModelForImageClassification, sizes)


def vit():
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    return built("vit", transformers.AutoModelForImageClassification, sizes, image_size=8, patch_size=4)


EMBEDDINGS = ["embed_tokens", "lm_head"]
ONLY_EXPERTS = {"target_modules": [], "target_parameters": EXPERTS}
VARIANTS = {
    "all-linear": (llama, {"target_modules": "all-linear"}),
    "rslora": (llama, {"use_rslora": True, "r": 3}),
    "patterns": (
        llama,
        {
            "rank_pattern": {"1.self_attn.q_proj": 4, "down_proj": 3},
            "alpha_pattern": {"0.mlp.down_proj": 9, ".*proj": 2},
        },
    ),
    "some-layers": (llama, {"layers_to_transform": [1], "exclude_modules": ["down_proj"]}),
    "regex": (llama, {"target_modules": r".*\.0\..*(k|up)_proj"}),
    "mica": (llama, {"init_lora_weights": "mica"}),
    "dora": (biased, {"use_dora": True, "target_modules": "all-linear"}),
    "dora-embedding": (llama, {"use_dora": True, "target_modules": EMBEDDINGS}),
    "conv1d": (gpt2, {"target_modules": ["c_attn", "c_proj", "c_fc"]}),
    "conv1d-dora": (gpt2, {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "convolution": (resnet, {"target_modules": ["convolution"], "modules_to_save": ["classifier"]}),
    "convolution-dora": (resnet, {"target_modules": ["convolution"], "use_dora": True}),
    "renamed-on-disk": (vit, {"target_modules": "all-linear"}),
    "embedding": (llama, {"target_modules": ["embed_tokens"]}),
    "lora-bias": (biased, {"lora_bias": True}),
    "all-biases": (biased, {"bias": "all", "lora_bias": True}),
    "own-biases": (biased, {"bias": "lora_only"}),
    "copies": (llama, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "added-tokens": (llama, {"tokens": 27}),
    "added-tokens-copies": (llama, {"tokens": 27, "modules_to_save": EMBEDDINGS}),
    "added-tokens-adapted": (llama, {"tokens": 27, "target_modules": EMBEDDINGS}),
    "trainable-tokens": (llama, {"trainable_token_indices": [22, 3]}),
    "trainable-tokens-both": (llama, {"trainable_token_indices": {"embed_tokens": [9, 0], "lm_head": [23]}}),
    "experts": (qwen3_moe, {"target_parameters": EXPERTS[::-1], "rank_pattern": {"experts.down_proj": 3}}),
    "experts-square": (lambda: qwen3_moe(8), {"target_modules": [], "target_parameters": EXPERTS[:1]}),
    "experts-and-router": (qwen3_moe, {"target_modules": [], "target_parameters": [*EXPERTS, "mlp.gate.weight"]}),
    "experts-by-old-names": (lambda: built("mixtral", num_local_experts=3), {"target_modules": ["w1", "w2", "w3"]}),
    "experts-transposed": (gpt_oss, ONLY_EXPERTS),
    "experts-transposed-square": (gpt_oss, {"target_modules": [], "target_parameters": EXPERTS[1:]}),
}
STAY_TIED = {
    "tied": (tied, {}),
    "tied-added-tokens": (tied, {"tokens": 27}),
    "tied-trainable-tokens": (tied, {"tokens": 27, "trainable_token_indices": [22, 26]}),
    "tied-ensured-copies": (tied, {"modules_to_save": EMBEDDINGS, "ensure_weight_tying": True}),
    "tied-ensured": (tied, {"target_modules": EMBEDDINGS, "ensure_weight_tying": True}),
}
UNTIED = {
    "untied-head": (tied, {"target_modules": ["lm_head"]}),
    "untied-embedding": (tied, {"target_modules": ["embed_tokens"], "tokens": 27}),
    "untied-both": (tied, {"target_modules": EMBEDDINGS}),
    "untied-head-copy": (tied, {"modules_to_save": ["lm_head"]}),
    "untied-embedding-copy": (tied, {"modules_to_save": ["embed_tokens"], "tokens": 27}),
    "untied-tokens": (tied, {"trainable_token_indices": {"embed_tokens": [9], "lm_head": [23]}}),
    "untied-conv1d": (gpt2, {"target_modules": ["attn.c_proj", "lm_head"]}),  # saves fan_in_fan_out as false
    "untied-gpt2": (gpt2, {"target_modules": ["wte"]}),
    "untied-mamba": (mamba, {"target_modules": ["embeddings", "in_proj"], "tokens": 27}),
    "untied-modernbert": (modernbert, {"target_modules": ["tok_embeddings"], "tokens": 27}),
    "untied-bert": (bert, {"target_modules": ["word_embeddings", "query"], "bias": "all"}),
}


@pytest.mark.parametrize("variant", VARIANTS | STAY_TIED | UNTIED)
def test_same_logits_as_the_unmerged_model(variant, tmp_path):
    build, settings = (VARIANTS | STAY_TIED | UNTIED)[variant]
    base = saved(build(), tmp_path / "base")
    model, inputs = adapted(base, **settings), IMAGES if build in (resnet, vit) else TOKENS
    wanted = logits_of(model, inputs)
    if "tokens" not in settings:
        assert (wanted - logits_of(base, inputs)).abs().max() > 1e-3 * wanted.abs().max()
    adapter = save_adapter(model, tmp_path / "adapter")
    torch.save(model.state_dict(), adapter / "running.pt")
    for source, origin in ((adapter, "base_model_name_or_path"), (adapter / "running.pt", "checkpoint")):
        report = merge(source, tmp_path / origin, "--strict").expect(0).json
        assert (report["merge"]["base_source"], report["merge"]["untied"]) == (origin, variant in UNTIED)
        assert_same_model(tmp_path / origin, wanted, inputs)
        if variant not in UNTIED:
            assert (
                load_file(tmp_path / origin / "model.safetensors").keys()
                == load_file(tmp_path / "base" / "model.safetensors").keys()
            )
    assert ckpt("load-mismatch", adapter, tmp_path / "base", "--json").expect(0).json["coverage"] == 1


@pytest.mark.parametrize("stage", ["z2", "z3"])
@pytest.mark.parametrize("run", ["gpt2", "llama"])
@pytest.mark.parametrize(
    ("save", "origin"),
    [("lean", "base_model_name_or_path"), ("lean", "--base"), ("whole", "checkpoint"), ("whole", "--base")],
)
def test_real_zero_saves(stage, run, save, origin, tmp_path, monkeypatch):
    """The Llama ran in bf16, so only its masters give these logits."""
    monkeypatch.chdir(RUNS)
    source, flags = f"{run}/{stage}/{save}", ["--base", f"{run}/base"] if origin == "--base" else []
    report = merge(source, tmp_path / "out", "--strict", "--dtype", "fp32", *flags).expect(0).json
    assert report["merge"]["base_source"] == origin
    assert_same_model(tmp_path / "out", load_file(f"{run}/{stage}/logits.safetensors")["logits"])
    merge(source, tmp_path / "one.safetensors", *flags).expect(0)
    dtypes = {each.dtype for each in load_file(tmp_path / "one.safetensors").values()}
    assert dtypes == {torch.bfloat16 if run == "llama" else torch.float32}


@pytest.mark.parametrize("stage", ["z2", "z3"])
def test_rows_of_added_tokens_come_from_the_file_beside_the_tag(stage, tmp_path):
    lean, base = RUNS / "llama" / stage / "lean", RUNS / "llama" / "base"
    ckpt("load-mismatch", lean, base).expect(0)
    assert "adapter fits" in " ".join(ckpt("restore", lean, "--model", base, "--json").expect(0).out.split())
    ckpt("convert-zero", lean, tmp_path / "adapter", "--format", "peft", "--strict").expect(0)
    ckpt("convert-zero", lean, tmp_path / "running.pt", "--base", base, "--strict").expect(0)
    model = loaded(base).float()
    model.resize_token_embeddings(27, mean_resizing=False)
    model = peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
    torch.testing.assert_close(logits_of(model), load_file(lean.parent / "logits.safetensors")["logits"])
    corpus.assert_same_bits(torch.load(tmp_path / "running.pt"), model.state_dict())


def test_added_tokens_whose_rows_were_not_saved(tmp_path):
    run, base = shutil.copytree(RUNS / "llama" / "z3" / "lean", tmp_path / "run"), RUNS / "llama" / "base"
    save_file({name: torch.empty(0) for name in load_file(run / WEIGHTS)}, run / WEIGHTS)
    edit_config(run, base_model_name_or_path=str(base))
    kind, text = refusal(run)
    assert (kind, "resized" in text) == ("missing-weights", True)
    assert refusal(run, "--base", base)[0] == "adapter-incomplete"
    (run / WEIGHTS).unlink()
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(each): each for each in range(24)}, "0"))
    tokenizer.save(str(run / "tokenizer.json"))
    merge(run, tmp_path / "a", "--strict").expect(0)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save(str(run / "tokenizer.json"))
    assert refusal(run)[0] == "adapter-incomplete"


@pytest.mark.parametrize("part", ["lora_A", "lora_B"])
def test_checksums_cover_the_factors(part, tmp_path):
    model = adapted(saved(llama(), tmp_path / "base"))
    state = peft.get_peft_model_state_dict(model)
    model.peft_config["default"].save_pretrained(tmp_path / "adapter")
    torch.save(state, path := tmp_path / "adapter" / "adapter_model.bin")
    raw = bytearray(path.read_bytes())
    raw[raw.index(state[f"{Q}.{part}.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(raw)
    assert refusal(tmp_path / "adapter")[0] == "crc-mismatch"


def test_base_that_is_not_what_the_run_had(tmp_path):
    other = loaded(RUNS / "gpt2" / "base")
    other.transformer.h[0].mlp.c_fc.weight.data += 1
    other.save_pretrained(tmp_path / "other")
    arguments = (RUNS / "gpt2" / "z3" / "whole", tmp_path / "out", "--base", tmp_path / "other")
    assert merge(*arguments).expect(2).kinds("error") == ["base-differs"]
    merge(*arguments, "--accept", "base-differs").expect(0)
    assert torch.equal(
        loaded(tmp_path / "out").transformer.h[0].mlp.c_fc.weight, other.transformer.h[0].mlp.c_fc.weight
    )


def test_base_from_the_hub_cache(adapter, tmp_path, monkeypatch):
    model = tmp_path / "cache" / "models--org--name"
    shutil.move(tmp_path / "base", model / "snapshots" / "abc")
    (model / "refs").mkdir()
    (model / "refs" / "main").write_text("abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    edit_config(adapter, base_model_name_or_path="org/name", revision="other")
    assert refusal(adapter)[0] == "no-base"
    edit_config(adapter, revision=None)
    assert merge(adapter, tmp_path / "out").expect(0).json["merge"]["base"].startswith(str(model))


@pytest.mark.parametrize(
    ("auto", "task", "build"),
    [
        (transformers.AutoModelForSequenceClassification, "SEQ_CLS", tied),
        (transformers.AutoModelForTokenClassification, "TOKEN_CLS", bert),
    ],
)
def test_classifier_on_a_language_model(auto, task, build, tmp_path):
    build().save_pretrained(tmp_path / "base")
    model = adapted(auto.from_pretrained(tmp_path / "base", num_labels=3), task_type=task, target_modules=None)
    merge(save_adapter(model, tmp_path / "adapter"), tmp_path / "out", "--strict").expect(0)
    assert_same_model(tmp_path / "out", logits_of(model))


def test_base_without_its_prefix_and_adapter_without_it(tmp_path):
    base = saved(gpt2(), tmp_path / "base")
    model = adapted(base, target_modules=["c_attn", "lm_head"])
    weights = load_file(tmp_path / "base" / "model.safetensors")
    bare = {name.removeprefix("transformer."): each for name, each in weights.items()}
    save_file(bare, tmp_path / "base" / "model.safetensors", {"format": "pt"})
    merge(save_adapter(model, tmp_path / "adapter"), tmp_path / "out", "--strict").expect(0)
    assert_same_model(tmp_path / "out", logits_of(model))

    base.transformer = adapted(base.transformer, target_modules=["c_fc"])
    merge(save_adapter(base.transformer, tmp_path / "inner"), tmp_path / "two", "--base", tmp_path / "base").expect(0)
    assert_same_model(tmp_path / "two", logits_of(base))


def test_adapter_of_transformers_4_on_separate_experts(tmp_path):
    """Its keys are the names on disk. PEFT converts them on loading."""
    base = saved(built("mixtral", num_local_experts=2), tmp_path / "base")
    adapter, weights = tmp_path / "adapter", {}
    peft.LoraConfig(r=2, lora_alpha=5, target_modules=["w1", "w2", "w3"]).save_pretrained(adapter)
    for name, each in load_file(tmp_path / "base" / "model.safetensors").items():
        if ".experts." in name:
            stem = f"base_model.model.{name.removesuffix('weight')}"
            weights[f"{stem}lora_A.weight"] = torch.randn(2, each.shape[1]) * 0.2
            weights[f"{stem}lora_B.weight"] = torch.randn(each.shape[0], 2) * 0.2
    save_file(weights, adapter / WEIGHTS)
    merge(adapter, tmp_path / "out", "--base", tmp_path / "base", "--strict").expect(0)
    assert_same_model(tmp_path / "out", logits_of(peft.PeftModel.from_pretrained(base, adapter)))


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.line, self.cube = torch.nn.Conv1d(3, 8, 2), torch.nn.Conv3d(1, 2, 2)
        self.grouped = torch.nn.Conv1d(8, 8, 1, groups=2)
        self.attention = torch.nn.MultiheadAttention(8, 2)

    def forward(self, images):
        hidden = self.grouped(self.line(images.flatten(2)))[0].T
        return torch.cat([self.attention(hidden, hidden, hidden)[0].flatten(), self.cube(images[None]).flatten()])


@pytest.mark.parametrize("version", [peft.__version__, "0.20.0"])
def test_plain_torch_model_to_one_file(version, tmp_path):
    """Before 0.22, PEFT applied the adapter of attention's `out_proj` twice, and it makes up for that on loading."""
    base = Plain().eval()
    torch.save(base.state_dict(), tmp_path / "base.pt")
    adapter = save_adapter(adapted(base, target_modules=["line", "cube", "attention"]), tmp_path / "adapter")
    edit_config(adapter, peft_version=version)
    wanted = peft.PeftModel.from_pretrained(copy.deepcopy(base), adapter)(IMAGES)
    ckpt_cli.convert(adapter, tmp_path / "out.pt", merge_lora=True, base=tmp_path / "base.pt", strict=True)
    base.load_state_dict(torch.load(tmp_path / "out.pt"))
    torch.testing.assert_close(base(IMAGES), wanted)


@pytest.mark.parametrize(("build", "target", "flag"), [(biased, "o_proj", True), (gpt2, "attn.c_proj", False)])
def test_class_of_a_square_layer_counts_for_more_than_the_flag(build, target, flag, tmp_path):
    model = adapted(saved(build(), tmp_path / "base"), target_modules=[target])
    edit_config(save_adapter(model, tmp_path / "adapter"), fan_in_fan_out=flag)
    merge(tmp_path / "adapter", tmp_path / "out", "--strict").expect(0)
    assert_same_model(tmp_path / "out", logits_of(model))
    assert {each.name for each in (tmp_path / "out").iterdir()} == {each.name for each in (tmp_path / "base").iterdir()}


def test_one_of_several_adapters(tmp_path):
    model = adapted(saved(llama(), tmp_path / "base"), modules_to_save=["norm"])
    first = logits_of(model)
    model.add_adapter("second", peft.LoraConfig(r=3, lora_alpha=1, target_modules=["q_proj", "lm_head"]))
    model.set_adapter("second")
    second = logits_of(randomized(model))
    folder = save_adapter(model, tmp_path / "adapters")
    torch.save(model.state_dict(), folder / "running.pt")
    assert merge(folder / "running.pt", tmp_path / "out").expect(2).kinds("error") == ["ambiguous-key"]
    for source in (folder, folder / "running.pt"):
        for name, wanted in (("default", first), ("second", second)):
            merge(source, tmp_path / "out", "--adapter", name, "--force", "--strict").expect(0)
            assert_same_model(tmp_path / "out", wanted)


def test_altered_base_that_the_checkpoint_holds(tmp_path):
    model = adapted(saved(llama(), tmp_path / "base"), init_lora_weights="pissa")
    adapter = save_adapter(model, tmp_path / "adapter")
    torch.save(model.state_dict(), adapter / "running.pt")
    assert "PiSSA" in merge(adapter, tmp_path / "out").expect(2).json["error"]["message"]
    merge(adapter / "running.pt", tmp_path / "out", "--base", tmp_path / "base", "--strict").expect(0)
    assert_same_model(tmp_path / "out", logits_of(model))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A bf16 base whose weights each take several windows, cut in the middle of rows."""
    folder = tmp_path_factory.mktemp("wide")
    base = llama(hidden_size=522, intermediate_size=1100, num_hidden_layers=1, vocab_size=1300, num_attention_heads=3)
    base = base.bfloat16()
    base.model.norm.float()
    return saved(base, folder)


@pytest.mark.parametrize("use_dora", [False, True])
def test_rounds_once_and_to_the_same_bytes_however_it_is_cut(use_dora, wide, tmp_path):
    base = wide
    targets = ["embed_tokens", "up_proj", "down_proj"]
    model = adapted(copy.deepcopy(base).float(), r=16, target_modules=targets, use_dora=use_dora)
    adapter = save_adapter(model, tmp_path / "adapter")
    wanted = model.merge_and_unload().state_dict()
    outputs = []
    for flags in (["--jobs", 1], ["--jobs", 3], ["--max-shard-size", "1500KB"], ["--format", "torch"]):
        out = tmp_path / f"out{len(outputs)}"
        assert merge(adapter, out, "--strict", *flags).expect(0).json["dtype"] == "bfloat16"
        table = ckpt_cli.open_checkpoint(out)
        outputs.append({name: torch.from_numpy(table.read(name).copy()) for name in table.tensors})
        corpus.assert_same_bits(outputs[-1], outputs[0])
        assert {name for name, each in table.tensors.items() if each.dtype.name == "float32"} == {"model.norm.weight"}
    merge(adapter, tmp_path / "exact.safetensors", "--dtype", "fp32").expect(0)
    exact = load_file(tmp_path / "exact.safetensors")
    torch.testing.assert_close(exact, wanted, rtol=1e-5, atol=1e-6)
    corpus.assert_same_bits({name: each.bfloat16().float() for name, each in exact.items()}, outputs[0])


@pytest.mark.parametrize(("size", "kinds"), [(1e-2, []), (1e-4, ["update-rounded"])])
def test_says_what_rounding_lost(size, kinds, wide, tmp_path):
    base = wide
    model = adapted(copy.deepcopy(base).float(), target_modules=["up_proj"])
    layer = model.base_model.model.model.layers[0].mlp.up_proj
    layer.lora_B["default"].weight.data *= size * 20
    result = merge(save_adapter(model, tmp_path / "adapter"), tmp_path / "out", "--accept", "update-rounded").expect(0)
    delta = layer.get_delta_weight("default").detach()
    written = load_file(tmp_path / "out" / "model.safetensors")["model.layers.0.mlp.up_proj.weight"].float()
    lost = ((written - layer.weight - delta).norm() / delta.norm()).item()
    assert result.json["merge"]["rounding_loss"] == pytest.approx(lost, rel=0.2)
    assert result.kinds("warnings") == kinds
    exact = merge(tmp_path / "adapter", tmp_path / "exact", "--dtype", "fp32", "--strict", "--dry-run").expect(0)
    assert exact.json["merge"]["rounding_loss"] is None


@pytest.fixture
def adapter(tmp_path):
    return save_adapter(adapted(saved(llama(), tmp_path / "base")), tmp_path / "adapter")


def refusal(source, *flags):
    result = merge(source, source.parent / "out", *flags).expect(2)
    assert not (source.parent / "out").exists()
    return result.json["error"]["kind"], " ".join(result.err.split())


@pytest.mark.parametrize(
    ("settings", "kind", "words"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "unmergeable", "PiSSA"),
        ({"init_lora_weights": "OLoRA"}, "unmergeable", "OLoRA"),
        ({"init_lora_weights": "loftq"}, "unmergeable", "LoftQ"),
        ({"init_lora_weights": "novel"}, "unmergeable", "'novel'"),
        ({"alora_invocation_tokens": [3]}, "unmergeable", "aLoRA"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "unmergeable", "layer_replication"),
        ({"use_novelty": 0.5}, "unmergeable", "use_novelty"),
        ({"peft_type": "ADALORA"}, "peft-method", "ADALORA"),
        ({"lora_alpha": ...}, "bad-config", "no lora_alpha"),
        ({"lora_alpha": 0}, "bad-config", "lora_alpha of 0"),
        ({"lora_alpha": "16"}, "bad-config", "lora_alpha"),
        ({"r": 0}, "bad-config", "r as 0"),
        ({"r": 4}, "bad-config", "rank is 4, but these have 2"),
        ({"use_dora": True}, "bad-config", "use_dora"),
        ({"alpha_pattern": {"(": 1}}, "bad-config", "not a regular expression"),
        ({"target_modules": ["q_proj", "down_proj", "k_proj"]}, "adapter-incomplete", "k_proj"),
        ({"modules_to_save": ["lm_head"]}, "adapter-incomplete", "lm_head.weight"),
        ({"base_model_name_or_path": "no-such/model"}, "no-base", "--base"),
        ({"base_model_name_or_path": "memory://base"}, "no-base", "--base"),
    ],
    ids=str,
)
def test_config_that_cannot_be_followed(settings, kind, words, adapter):
    edit_config(adapter, **settings)
    found, text = refusal(adapter)
    assert (found, words in text) == (kind, True), text


def test_unknown_settings_at_their_default_and_a_config_from_elsewhere(adapter, tmp_path):
    edit_config(adapter, use_novelty=False, novel_config=None, novel_pattern={})
    (adapter / "adapter_config.json").rename(tmp_path / "config of the run.json")
    kind, text = refusal(adapter, "--base", tmp_path / "base")
    assert (kind, "--adapter-config" in text) == ("no-adapter-config", True)
    merge(adapter, tmp_path / "out", "--adapter-config", tmp_path / "config of the run.json", "--strict").expect(0)


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({f"{Q}.lora_B.weight": None}, "adapter-unused", "layers.0.self_attn.q_proj"),
        ({f"{Q}.lora_E": torch.ones(2)}, "adapter-unused", "lora_E"),
        ({f"{Q}.lora_magnitude_vector": torch.ones(16)}, "bad-config", "use_dora off"),
        ({f"{Q}.lora_B.weight": torch.ones(16, 2, dtype=torch.int8)}, "unmergeable", "floating"),
        ({f"{Q}.lora_A.weight": torch.ones(0)}, "hollow", "hollow save"),
        ({f"{Q}.base_layer.bias": torch.ones(16)}, "base-differs", "q_proj.base_layer.bias"),
        ({"base_model.model.projector.weight": torch.ones(2, 2)}, "base-differs", "projector"),
        ({"base_model.model.model.embed_tokens.weight": torch.ones(27, 16)}, "base-differs", "lm_head.weight"),
        (
            {
                "base_model.model.model.embed_tokens.weight": torch.ones(27, 16),
                "base_model.model.lm_head.weight": torch.ones(26, 16),
            },
            "unmergeable",
            "different amounts",
        ),
    ],
    ids=lambda each: "".join(each).rpartition("proj.")[2],
)
def test_every_tensor_is_used_or_nothing_is_written(changes, kind, words, adapter):
    weights = load_file(adapter / WEIGHTS) | changes
    save_file({name: each for name, each in weights.items() if each is not None}, adapter / WEIGHTS)
    found, text = refusal(adapter)
    assert (found, words in text) == (kind, True), text


@pytest.mark.parametrize(
    ("settings", "kind", "words"),
    [
        ({"intermediate_size": 12}, "base-differs", "layers.1.mlp.down_proj.lora_A.weight [2, 20] against [2, 12]"),
        ({"num_hidden_layers": 1}, "base-differs", "layers.1.self_attn.q_proj.lora_B.weight"),
        ({"num_hidden_layers": 3}, "adapter-incomplete", "layers.2.self_attn.q_proj.weight"),
    ],
)
def test_wrong_base(settings, kind, words, adapter, tmp_path):
    llama(**settings).save_pretrained(tmp_path / "other")
    found, text = refusal(adapter, "--base", tmp_path / "other")
    assert (found, words in text) == (kind, True), text
    assert not ckpt("load-mismatch", adapter, tmp_path / "other", "--json").expect(1).json["loads"]


def test_quantized_bases_that_are_not_read(adapter, tmp_path):
    base, name = tmp_path / "base", "model.layers.0.self_attn.q_proj.weight"
    weights = load_file(base / "model.safetensors")
    codes = {name: weights[name].to(torch.float8_e4m3fn), f"{name}_zero_point": torch.ones(1, 1)}
    save_file(weights | codes, tmp_path / "fp8.safetensors")
    kind, text = refusal(adapter, "--base", tmp_path / "fp8.safetensors")
    assert (kind, "16-bit" in text) == ("quantized", True)

    # A QLoRA run holds codes where its frozen weights would be.
    model = peft.PeftModel.from_pretrained(llama(), adapter)
    packed = {"": torch.ones(128, 1, dtype=torch.uint8), ".absmax": torch.ones(4)}
    packed[".quant_state.bitsandbytes__nf4"] = torch.ones(9, dtype=torch.uint8)
    packed = {f"{Q}.base_layer.weight{leaf}": each for leaf, each in packed.items()}
    torch.save(model.state_dict() | packed, adapter / "running.pt")
    merge(adapter / "running.pt", tmp_path / "merged", "--strict").expect(0)
    assert_same_model(tmp_path / "merged", logits_of(model))
    edit_config(base, "config.json", quantization_config={"quant_method": "bitnet"})
    assert refusal(adapter)[0] == "quantized"


def test_layers_that_no_weight_can_hold(tmp_path):
    torch.save(Plain().state_dict(), tmp_path / "plain.pt")
    grouped = save_adapter(adapted(Plain(), target_modules=["grouped"]), tmp_path / "grouped")
    assert "groups" in refusal(grouped, "--base", tmp_path / "plain.pt")[1]
    unbiased = save_adapter(adapted(saved(llama(), tmp_path / "base"), lora_bias=True), tmp_path / "unbiased")
    assert "no bias" in refusal(unbiased)[1]
    t5 = built("t5", transformers.AutoModelForSeq2SeqLM, {"vocab_size": 8, "d_model": 4, "d_ff": 6, "num_layers": 1})
    head = save_adapter(adapted(saved(t5, tmp_path / "t5"), target_modules=["lm_head"]), tmp_path / "head")
    assert "encoder-decoder" in refusal(head)[1]


def test_embedding_that_norms_its_output(tmp_path):
    base = saved(
        built("muse_spark_text", transformers.AutoModel, head_dim=8, mlp_layer_types=["dense"] * 2), tmp_path / "base"
    )
    adapter = save_adapter(adapted(base, target_modules=["embed_tokens"]), tmp_path / "adapter")
    assert "norm or scale their own output" in refusal(adapter)[1]


def test_trainable_tokens_under_a_tie_that_peft_overlooks(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": 24, "embed_dim": 8, "ffn_dim": 12, "layers": 1, "attention_heads": 2}
    config = transformers.Kosmos2_5Config(text_config=text, vision_config=vision, latent_query_num=2)
    base = saved(transformers.Kosmos2_5ForConditionalGeneration(config), tmp_path / "base")
    model = adapted(base, trainable_token_indices=[9], target_modules=["fc1"])
    assert type(model.get_output_embeddings()) is torch.nn.Linear
    assert "whether PEFT carried" in refusal(save_adapter(model, tmp_path / "adapter"))[1]


SEQ2SEQ = {"vocab_size": 24, "d_model": 8, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 12))
}
SPEECH = {"num_mel_bins": 3, "max_source_positions": 32, "decoder_start_token_id": 1, "begin_suppress_tokens": None}


@pytest.mark.parametrize(
    ("model_type", "sizes", "settings", "inputs"),
    [
        ("bart", {}, {"target_modules": ["q_proj"], "tokens": 27}, TOKENS),
        ("marian", {"decoder_start_token_id": 0}, {"target_modules": ["q_proj"], "tokens": 27}, TOKENS),
        ("whisper", SPEECH, {"target_modules": ["q_proj", "proj_out"]}, IMAGES.flatten(2)),
    ],
    ids=["added-tokens", "added-tokens-in-two-settings", "untied-head"],
)
def test_encoder_decoders(model_type, sizes, settings, inputs, tmp_path):
    auto = transformers.AutoModelForSpeechSeq2Seq if sizes is SPEECH else transformers.AutoModelForSeq2SeqLM
    built(model_type, auto, SEQ2SEQ | sizes).save_pretrained(tmp_path / "base")
    model = adapted(auto.from_pretrained(tmp_path / "base"), **settings)
    merge(save_adapter(model, tmp_path / "adapter"), tmp_path / "out", "--strict").expect(0)
    found, wanted = (each(inputs, decoder_input_ids=TOKENS).logits for each in (loaded(tmp_path / "out"), model))
    torch.testing.assert_close(found, wanted)


def test_added_tokens_where_each_language_has_a_vocabulary(tmp_path):
    sizes = {"langs": ["en", "de"], "src_vocab_size": 24, "tgt_vocab_size": 24}
    sizes |= {key: each for key, each in SEQ2SEQ.items() if key != "vocab_size"}
    base = saved(built("fsmt", transformers.AutoModelForSeq2SeqLM, sizes), tmp_path / "base")
    adapted(base, target_modules=["q_proj"], tokens=27).save_pretrained(tmp_path / "a", save_embedding_layers=True)
    assert "each have a vocabulary" in refusal(tmp_path / "a")[1]


def test_square_experts_need_to_know_the_release(tmp_path):
    model = adapted(saved(gpt_oss(), tmp_path / "base"), target_modules=[], target_parameters=EXPERTS[1:])
    edit_config(save_adapter(model, tmp_path / "adapter"), peft_version="0.19.0")
    assert "which way round" in refusal(tmp_path / "adapter")[1]


def test_tied_head_whose_name_is_not_known(tmp_path):
    model = adapted(saved(tied(), tmp_path / "base"), target_modules=["embed_tokens"], task_type="CAUSAL_LM")
    adapter = save_adapter(model, tmp_path / "adapter")
    assert refusal(adapter, "--base", tmp_path / "base" / "model.safetensors")[0] == "unmergeable"
    assert merge(adapter, tmp_path / "one.safetensors", "--strict").expect(0).says("tie_word_embeddings=False")
    plain = llama()
    plain.load_state_dict(load_file(tmp_path / "one.safetensors"))
    torch.testing.assert_close(logits_of(plain), logits_of(model))


def test_doubts(adapter, tmp_path):
    fresh = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj", "embed_tokens"]))
    assert refusal(save_adapter(fresh, tmp_path / "fresh"), "--base", tmp_path / "base")[0] == "adapter-zero"
    edit_config(adapter, target_modules=["q_proj"])
    assert refusal(adapter)[0] == "merge-doubt"
    edit_config(adapter, target_modules=["q_proj", "down_proj"], alpha_pattern={".*": 1, "q_proj": 2})
    merge(adapter, tmp_path / "out", "--dry-run", "--strict").expect(0)
    edit_config(adapter, peft_version=...)
    assert refusal(adapter)[0] == "merge-doubt"


def test_flags_and_sources_that_do_not_go_with_a_merge(adapter, tmp_path):
    assert refusal(adapter, "--format", "peft")[0] == refusal(adapter, "--exclude-frozen-parameters")[0] == "usage"
    assert refusal(tmp_path / "base")[0] == "no-adapter"
    assert refusal(adapter, "--base", adapter)[0] == "base-differs"
    assert merge(adapter, tmp_path / "base", "--force").expect(2).kinds("error") == ["output-is-input"]
