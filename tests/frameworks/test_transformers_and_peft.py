"""Our outputs, opened by real transformers and peft."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models

from support import corpus, live_peft
from support.cli import ckpt
from support.ranks import run_ranks

TOKENS = torch.tensor([[3, 9, 27, 5, 14]])
LORA = "hf-lora-z3"


def pretrained(folder):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation="eager", output_loading_info=True
    )
    assert not any(info.values()), info
    return model.eval()


def llama():
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(corpus.source("hf-llama-z2"))
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


@pytest.mark.parametrize(
    ("case", "flags", "dtype"),
    [
        *((case, [], torch.float32) for case in corpus.cases("hf-llama*", "hf-gpt2*", "hf-mixtral*", "hf-v4*")),
        ("hf-gpt2-tied-z3", ["--tied", "drop", "--dtype", "bf16", "--max-shard-size", "2KB"], torch.bfloat16),
        ("hf-gpt2-tied-z2", ["--format", "torch", "--max-shard-size", "4KB"], torch.float32),
        ("hf-accelerate-z3", ["--base", corpus.source("hf-llama-z2")], torch.float32),
    ],
)
def test_from_pretrained(case, flags, dtype, tmp_path):
    ckpt("convert-zero", corpus.source(case), tmp_path / "out", "--strict", *flags).expect(0)
    model, truth = pretrained(tmp_path / "out"), {name: each.to(dtype) for name, each in corpus.expected(case).items()}
    corpus.assert_same_bits(model.state_dict(), truth)
    twin = transformers.AutoModelForCausalLM.from_config(model.config).eval()
    twin.load_state_dict(truth, strict=True)
    assert torch.equal(model(TOKENS).logits, twin(TOKENS).logits)


def test_tokenizer_and_template_come_from_the_base(tmp_path):
    words = Tokenizer(models.WordLevel({"?": 0, "hello": 1}, unk_token="?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = {"default": "{{ messages[0].content }}", "tools": "none"}
    tokenizer.save_pretrained(tmp_path / "base")
    (tmp_path / "base" / "config.json").write_text('{"model_type": "other"}')
    ckpt("convert-zero", corpus.source("hf-llama-z3"), tmp_path / "out", "--base", tmp_path / "base").expect(0)
    loaded = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (loaded.chat_template, loaded("hello")["input_ids"]) == (tokenizer.chat_template, [1])
    assert json.loads((tmp_path / "out" / "config.json").read_text())["model_type"] == "llama"
    assert not {"trainer_state.json", "training_args.bin"} & {path.name for path in (tmp_path / "out").iterdir()}


def test_adapter_from_a_trainer_checkpoint(tmp_path):
    ckpt("convert-zero", corpus.source(LORA), tmp_path / "adapter", "--format", "peft", "--strict").expect(0)
    model = peft.PeftModel.from_pretrained(llama(), tmp_path / "adapter")
    corpus.assert_same_bits(
        {name: each for name, each in model.state_dict().items() if "lora_" in name}, corpus.expected(LORA)
    )
    assert (
        load_file(tmp_path / "adapter" / "adapter_model.safetensors").keys()
        == peft.get_peft_model_state_dict(model).keys()
    )
    ckpt("convert-zero", corpus.source(LORA), tmp_path / "unasked", "--strict").expect(0)
    corpus.assert_same_bits(
        *(load_file(tmp_path / each / "adapter_model.safetensors") for each in ("unasked", "adapter"))
    )

    llama().save_pretrained(tmp_path / "base")
    ckpt("convert-zero", corpus.source(LORA), tmp_path / "full.pt", "--base", tmp_path / "base", "--strict").expect(0)
    twin = peft.get_peft_model(llama(), peft.LoraConfig.from_pretrained(tmp_path / "adapter")).eval()
    twin.load_state_dict(torch.load(tmp_path / "full.pt"), strict=True)
    assert list(torch.load(tmp_path / "full.pt")) == list(twin.state_dict())
    assert torch.equal(twin(TOKENS).logits, model(TOKENS).logits)
    assert not torch.equal(twin(TOKENS).logits, llama()(TOKENS).logits)


TARGETS = {"target_modules": ["q_proj", "down_proj"]}
CONFIGS = {
    "lora": peft.LoraConfig(r=2, modules_to_save=["lm_head", "norm"], **TARGETS),
    "dora": peft.LoraConfig(r=2, use_dora=True, lora_bias=False, **TARGETS),
    "embedding": peft.LoraConfig(r=2, target_modules=["embed_tokens"]),
    "tokens": peft.LoraConfig(r=2, trainable_token_indices=[3, 9], **TARGETS),
    "ia3": peft.IA3Config(feedforward_modules=["down_proj"], **TARGETS),
    "loha": peft.LoHaConfig(r=2, **TARGETS),
    "lokr": peft.LoKrConfig(r=2, **TARGETS),
    "oft": peft.OFTConfig(oft_block_size=4, target_modules=["q_proj"]),
    "norms": peft.LNTuningConfig(target_modules=["input_layernorm"]),
    "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "prefix": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


def tuned(config, name="default"):
    model = peft.get_peft_model(llama(), config, adapter_name=name).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.3)
    return model


@pytest.mark.parametrize("method", CONFIGS)
def test_each_method_gives_the_file_that_peft_would(method, tmp_path):
    model = tuned(CONFIGS[method], "mine")
    model.save_pretrained(tmp_path)
    torch.save({f"net.{name}": each for name, each in model.state_dict().items()}, tmp_path / "state.pt")
    ckpt("convert-zero", tmp_path / "state.pt", tmp_path / "out", "--format", "peft").expect(0)
    corpus.assert_same_bits(*(load_file(tmp_path / each / "adapter_model.safetensors") for each in ("out", "mine")))
    loaded = peft.PeftModel.from_pretrained(llama(), tmp_path / "out").eval()
    assert torch.equal(loaded(input_ids=TOKENS).logits, model(input_ids=TOKENS).logits)


def test_adapters_that_need_more_than_the_weights(tmp_path):
    model = tuned(CONFIGS["dora"])
    model.add_adapter("second", CONFIGS["lora"])
    torch.save(model.state_dict(), tmp_path / "state.pt")
    CONFIGS["lora"].save_pretrained(tmp_path / "lora")
    peft.VeraConfig().save_pretrained(tmp_path / "vera")

    def convert(*flags):
        return ckpt("convert-zero", tmp_path / "state.pt", tmp_path / "out", "--format", "peft", "--json", *flags)

    assert convert().expect(2).kinds("error") == ["ambiguous-key"]
    assert convert("--adapter", "second").expect(2).kinds("error") == ["no-adapter-config"]
    assert convert("--adapter", "second", "--adapter-config", tmp_path / "vera").expect(2).kinds("error") == [
        "peft-method"
    ]
    convert("--adapter", "second", "--adapter-config", tmp_path / "lora", "--accept", "adapter-zero").expect(0)
    wanted = peft.get_peft_model_state_dict(model, adapter_name="second")
    corpus.assert_same_bits(load_file(tmp_path / "out" / "adapter_model.safetensors"), wanted)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_tied_model_with_modules_to_save_from_a_real_tag(stage, tmp_path):
    logits = run_ranks(live_peft.train, stage, folder=tmp_path)[0]
    ckpt("convert-zero", tmp_path / "ckpt", tmp_path / "adapter", "--format", "peft", "--strict").expect(0)
    model = peft.PeftModel.from_pretrained(live_peft.gpt2(), tmp_path / "adapter").eval()
    assert torch.equal(model(live_peft.TOKENS).logits, logits)
    live_peft.gpt2().transformer.save_pretrained(tmp_path / "base")  # no prefix and no head, as on the hub
    ckpt("convert-zero", tmp_path / "ckpt", tmp_path / "full.pt", "--base", tmp_path / "base", "--strict").expect(0)
    corpus.assert_same_bits(torch.load(tmp_path / "full.pt"), model.state_dict())
