"""Merges random adapters into every language model of transformers that can be built small, and compares the logits.

    HF_HUB_OFFLINE=1 PYTHONPATH=scripts python -m lora.sweep [PACKAGE...]

It exits with 1 if any merge is silently wrong.
"""

from __future__ import annotations

import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import peft
import torch
from hub_names.models import model_classes, quiet
from hub_names.small import small_model
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

import ckpt_cli

_HEADS = ("ForConditionalGeneration", "ForCausalLM", "LMHeadModel", "ForMaskedLM")
_TOKENS = torch.tensor([[3, 9, 22, 5, 14, 2, 7, 11]])


def logits_of(model: torch.nn.Module) -> torch.Tensor:
    more = {"decoder_input_ids": _TOKENS} if model.config.is_encoder_decoder else {}
    torch.manual_seed(0)  # a few models draw numbers even so
    return model.eval()(input_ids=_TOKENS, use_cache=False, **more).logits


@torch.enable_grad()
def freeze_unreached(model: torch.nn.Module) -> None:
    """Some models use a layer's weight without calling the layer. Training would leave its adapter at zero."""
    logits_of(model).sum().backward()
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.grad is not None)


def shake(model: torch.nn.Module) -> None:
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn(parameter.shape) * 0.1)


def variants(model: PreTrainedModel) -> Iterator[tuple[str, dict[str, object]]]:
    names = {module: name for name, module in model.named_modules()}
    embedding, head = names.get(model.get_input_embeddings()), names.get(model.get_output_embeddings())
    layers = [name for module, name in names.items() if isinstance(module, torch.nn.Linear | Conv1D) and name != head]
    yield "linear", {"target_modules": layers}
    if experts := [name for name, each in model.named_parameters() if each.ndim == 3 and "experts" in name]:
        yield "experts", {"target_modules": [], "target_parameters": experts}
    if embedding and head:
        yield "embeddings", {"target_modules": [embedding, head]}
        yield "embedding-copy", {"target_modules": layers, "modules_to_save": [embedding]}
        yield "added-tokens", {"target_modules": layers}
        yield "tokens", {"target_modules": layers, "trainable_token_indices": [9, 5]}


def outcome(model_class: type[PreTrainedModel], base: Path, name: str, settings: dict[str, object]) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            model = model_class.from_pretrained(base)
            if name == "added-tokens":
                model.resize_token_embeddings(len(model.get_input_embeddings().weight) + 3, mean_resizing=False)
            before = logits_of(model)
            adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=5, **settings))
            freeze_unreached(adapted)
            shake(adapted)
            wanted = logits_of(adapted)
            adapted.save_pretrained(f"{scratch}/adapter", save_embedding_layers=name == "added-tokens" or "auto")
        except Exception:
            return "not tried", ""
        if not (moved := (wanted - before).abs().max()) > 1e-3 * wanted.abs().max():
            return "not tried", ""
        try:
            warnings = ckpt_cli.convert(f"{scratch}/adapter", f"{scratch}/out", merge_lora=True, no_fsync=True).warnings
        except ckpt_cli.CkptError as error:
            return "refused", error.message
        try:
            gap = float((logits_of(model_class.from_pretrained(f"{scratch}/out")) - wanted).abs().max() / moved)
        except Exception as error:
            return "WRONG", repr(error)
    detail = f"off by {gap:.1e} of what the adapter changes"
    if warnings:
        return "warned", f"{detail}; {warnings[0].message}"
    return ("right", "") if gap < 2e-3 else ("WRONG", detail)


@torch.no_grad()
def main(packages: list[str]) -> int:
    quiet()
    counts, types = Counter(), set()
    for model_class in (each for group in model_classes(packages) for each in group if each.__name__.endswith(_HEADS)):
        with tempfile.TemporaryDirectory() as base:
            try:
                torch.manual_seed(0)
                model = model_class(small_model(model_class).config)
                shake(model)
                logits_of(model)
                model.save_pretrained(base)
                tried = list(variants(model))
            except Exception:
                continue
            for name, settings in tried:
                kind, detail = outcome(model_class, Path(base), name, settings)
                counts[kind] += 1
                types.update([model_class.config_class.model_type] if kind != "not tried" else [])
                if detail:
                    print(f"{model_class.__name__}, {name}: {kind}: {detail:.250}", flush=True)
    print(f"\n{len(types)} model types:", ", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    return int(counts["WRONG"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
