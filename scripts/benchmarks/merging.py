"""Merging LoRA, beside a conversion and beside PEFT. Run as a program, it makes the inputs, or is PEFT's merge."""

import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.timing import Contender, compare
from benchmarks.workshop import Workshop

_RANK = 16
# Hidden size, intermediate size, layers, heads: those of Llama 3.2.
_SIZES = {"1 B": (2048, 8192, 16, 32), "3 B": (3072, 8192, 28, 24), "0.2 B": (2048, 8192, 3, 32)}
_VOCABULARY = {"0.2 B": 16_000}


def lora(shop: Workshop) -> None:
    """Merging rank 16 on all linear layers of a bf16 base of 1 B and of 3 B (20 GB of disk)."""
    _race(shop, "1 B", with_rivals=True)
    _race(shop, "3 B", with_rivals=False)


def lora_small(shop: Workshop) -> None:
    """The same at 0.2 B, for a quick look."""
    _race(shop, "0.2 B", with_rivals=True)


def _race(shop: Workshop, size: str, with_rivals: bool) -> None:
    base, adapter, program = shop.folder / "base", shop.folder / "adapter", [sys.executable, "-m", __name__]
    subprocess.run([*program, "make", size, base, adapter], check=True)
    ours = shop.convert("`ckpt convert-zero --merge-lora`", adapter, "merged", "--merge-lora", "--base", base)
    unsynced = shop.convert("with `--no-fsync`, as PEFT writes", adapter, "merged", *ours.command[4:], "--no-fsync")
    ours.reads = unsynced.reads = [base, adapter]
    plain = shop.convert("`ckpt convert-zero` of the base to fp32", base, "fp32")
    theirs = Contender("PEFT's load, merge and save", [*program, "peft", base, adapter, shop.out], ours.reads, 0, 2)
    shop.race(f"LoRA of rank {_RANK}, {size} parameters in bf16", ours, *([unsynced, plain, theirs] * with_rivals))
    if with_rivals:
        compare("merging, against converting to fp32", ours, plain, "at most 1.5x")
        compare("merging, against PEFT", ours, theirs, "at most 0.5x")
    shop.clear()


def _make(size: str, base: Path, adapter: Path) -> None:
    """Values repeat from layer to layer, which costs a merge nothing less."""
    import torch
    from safetensors.torch import save_file

    hidden, inner, layers, heads = _SIZES[size]
    vocabulary, keys = _VOCABULARY.get(size, 128_256), 8 * hidden // heads
    attention = {"q": (hidden, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, hidden)}
    mlp = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    linear = {f"self_attn.{name}_proj": shape for name, shape in attention.items()}
    linear |= {f"mlp.{name}_proj": shape for name, shape in mlp.items()}
    noise = (torch.randn(hidden * inner) * 0.02).bfloat16()

    def values(rows: int, columns: int) -> torch.Tensor:
        return noise.repeat(-(-rows * columns // len(noise)))[: rows * columns].view(rows, columns).clone()

    weights = {"model.embed_tokens.weight": values(vocabulary, hidden), "model.norm.weight": noise[:hidden] + 1}
    factors = {}
    for layer in (f"model.layers.{index}" for index in range(layers)):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            weights[f"{layer}.{norm}.weight"] = noise[:hidden] + 1
        for name, (rows, columns) in linear.items():
            weights[f"{layer}.{name}.weight"] = values(rows, columns)
            factors[f"base_model.model.{layer}.{name}.lora_A.weight"] = torch.randn(_RANK, columns) * 0.02
            factors[f"base_model.model.{layer}.{name}.lora_B.weight"] = torch.randn(rows, _RANK) * 0.01
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    }
    targets = [name.partition(".")[2] for name in linear]
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": _RANK, "lora_alpha": 32, "target_modules": targets}
    for folder, prefix, tensors, content in ((base, "", weights, config), (adapter, "adapter_", factors, settings)):
        folder.mkdir()
        save_file(tensors, folder / f"{prefix}model.safetensors", {"format": "pt"})
        (folder / f"{prefix}config.json").write_text(json.dumps(content))


def _merge_with_peft(base: str, adapter: str, out: str) -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype="auto"), adapter)
    model.merge_and_unload().save_pretrained(out)


if __name__ == "__main__":
    if sys.argv[1] == "make":
        _make(sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]))
    else:
        _merge_with_peft(*sys.argv[2:])
