"""From a merge that is refused to one that is right."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from support import corpus
from support.cli import ckpt
from support.hints import follows, pasted, words
from support.lora_models import adapted, llama, logits_of, save_adapter, saved


@follows
def test_rename_makes_the_adapter_fit(folder):
    base, good = shutil.copytree(corpus.CORPUS / "lora" / "llama" / "base", folder / "base"), folder / "good"
    shutil.copytree(corpus.CORPUS / "lora" / "llama" / "z2" / "lean", good, ignore=shutil.ignore_patterns("[gl]*"))
    weights = load_file(good / "adapter_model.safetensors")
    other = shutil.copytree(good, folder / "other")
    renamed = {name.replace(".model.model.", ".model.model.text_model."): each for name, each in weights.items()}
    save_file(renamed, other / "adapter_model.safetensors")

    def merge(source, out, *flags):
        return ckpt("convert-zero", source, folder / out, "--merge-lora", "--base", base, "--json", *flags)

    report = pasted(merge(other, "x").expect(2).json["error"]["hint"], "--json").expect(1).json
    merge(other, "found.safetensors", *words(report["suggested_renames"][0]["flag"])).expect(0)
    merge(good, "wanted.safetensors").expect(0)
    corpus.assert_same_bits(load_file(folder / "found.safetensors"), load_file(folder / "wanted.safetensors"))


@follows
def test_output_of_verls_merger_without_alpha(folder):
    base = saved(llama(), folder / "hf")
    model = adapted(base)
    config = save_adapter(model, folder / "hf" / "lora_adapter") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 0}))
    assert ckpt("inspect", config.parent, "--json").kinds("warnings") == ["adapter-zero"]
    for command in (["load-mismatch", folder / "hf"], ["convert-zero", folder / "x", "--format", "peft"]):
        assert ckpt(command[0], config.parent, *command[1:], "--json").expect(2).kinds("error") == ["adapter-zero"]

    hint = ckpt("convert-zero", folder / "hf", folder / "out", "--merge-lora", "--json").expect(2).json["error"]["hint"]
    assert "--adapter-config" in pasted(hint, "--json", OUT=folder / "out").expect(2).json["error"]["hint"]
    (folder / "alpha.json").write_text('{"r": 2, "lora_alpha": 5}')
    pasted(hint, "--adapter-config", folder / "alpha.json", "--strict", OUT=folder / "out").expect(0)
    torch.testing.assert_close(logits_of(AutoModelForCausalLM.from_pretrained(folder / "out")), logits_of(model))
