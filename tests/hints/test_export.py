"""The flags that a model folder suggests for keys that do not fit its config."""

import re

import torch
import transformers
from peft import PeftModel

from support import corpus, lora_models
from support.cli import ckpt
from support.hints import follows, words
from support.hub_models import case, change_weights, weights


def flags_in_hint(run, out, pattern):
    (problem,) = ckpt("convert-zero", run, out, "--json").expect(2).json["error"]["problems"]
    assert problem["kind"] == "config-misfit"
    return words(re.search(pattern, problem["hint"])[1])


@follows
def test_a_head_of_the_runs_own_is_left_out(folder):
    case("MixtralForCausalLM", folder)
    head = {"reward.summary.weight": torch.ones(1, 32)}
    change_weights(folder / "run", lambda tensors: {f"pretrained_model.{k}": v for k, v in tensors.items()} | head)
    flags = flags_in_hint(folder / "run", folder / "first", r"with (.*) if")
    ckpt("convert-zero", folder / "run", folder / "out", "--strict", *flags).expect(0)
    corpus.assert_same_bits(weights(folder / "out"), weights(folder / "saved"))


@follows
def test_one_of_two_models_is_chosen(folder):
    case("MixtralForCausalLM", folder)
    factors = {"student": 1, "teacher": 2}
    change_weights(folder / "run", lambda ts: {f"{n}.{k}": v * f for n, f in factors.items() for k, v in ts.items()})
    flags = flags_in_hint(folder / "run", folder / "first", r"command with (.*?) or with")
    ckpt("convert-zero", folder / "run", folder / "out", "--strict", *flags).expect(0)
    corpus.assert_same_bits(weights(folder / "out"), weights(folder / "saved"))


@follows
def test_an_adapter_is_written_alone(folder):
    model = lora_models.llama()
    model.save_pretrained(folder / "base")
    model.config.save_pretrained(folder / "run")
    model = lora_models.adapted(model, r=2, target_modules=["q_proj"])
    model.peft_config["default"].save_pretrained(folder / "run")
    torch.save(model.state_dict(), folder / "run/pytorch_model.bin")
    flags = flags_in_hint(folder / "run", folder / "first", r"with (.*) for the adapter")
    ckpt("convert-zero", folder / "run", folder / "out", "--strict", *flags).expect(0)
    loaded = PeftModel.from_pretrained(transformers.LlamaForCausalLM.from_pretrained(folder / "base"), folder / "out")
    corpus.assert_same_bits(loaded.state_dict(), model.state_dict())
