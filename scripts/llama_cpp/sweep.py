"""Exports a tiny model of each family, and adapters. llama.cpp must give transformers' logits and token ids."""

import sys
import tempfile
from pathlib import Path

import torch
import transformers

import ckpt_cli
from llama_cpp.programs import last_logits, serving
from support import gguf_models
from support.gguf_models import ADAPTERS, ADDED, MODELS, SPECIAL

PROMPT = "Hello WORLD, the quick brown fox jumps over 22 lazy dogs and it's naïve: def f(x): return x**2 ... привет мир"
LINES = gguf_models.lines(400, seed=2, more=[*SPECIAL, *ADDED, "</s>", "unseen", "Ωμέγα"] * 2)
MOST_ERROR = 1e-3


def error_of(model: torch.nn.Module, file: Path, *flags: object) -> float:
    """The largest difference between the logits, over the largest logit."""
    ids, found = last_logits(file, PROMPT, "-c", 256, *flags)
    with torch.no_grad():
        wanted = model(input_ids=torch.tensor([ids])).logits[0, -1]
    return ((torch.from_numpy(found) - wanted).abs().max() / wanted.abs().max()).item()


def differing_lines(kind: str, file: Path) -> list[str]:
    tokenizer = gguf_models.tokenizer_of(kind)
    with serving(file) as post:
        found = [post("/tokenize", content=line, add_special=True)["tokens"] for line in LINES]
    return [line for line, ids in zip(LINES, found, strict=True) if ids != tokenizer(line).input_ids]


def check_model(name: str, folder: Path) -> bool:
    model, file, kind = gguf_models.save(name, folder / "model"), folder / "model.gguf", MODELS[name][1]
    ckpt_cli.export(folder / "model", file, strict=True, no_fsync=True)
    error, lines = error_of(model, file), differing_lines(kind, file)
    print(f"{name:22} logits {error:.1e}   {kind:10} {len(lines)} of {len(LINES)} lines differ", *map(repr, lines[:1]))
    return error < MOST_ERROR and not lines


def check_adapter(name: str, folder: Path) -> bool:
    base, settings = ADAPTERS[name]
    model = gguf_models.save_adapter(gguf_models.save(base, folder / "base"), folder / "adapter", **settings)
    file, adapter, quick = folder / "base.gguf", folder / "adapter.gguf", {"strict": True, "no_fsync": True}
    ckpt_cli.export(folder / "base", file, **quick)
    ckpt_cli.export(folder / "adapter", adapter, format="gguf-lora", base=folder / "base", **quick)
    error, without = error_of(model, file, "--lora", adapter), error_of(model, file)
    print(f"{name:22} logits {error:.1e}   on {base}; {without:.1e} without --lora")
    return error < MOST_ERROR < without


def main(chosen: list[str]) -> int:
    transformers.logging.disable_progress_bar()
    failed = []
    for names, check in ((MODELS, check_model), (ADAPTERS, check_adapter)):
        for name in names:
            with tempfile.TemporaryDirectory() as folder:
                if (name in chosen or not chosen) and not check(name, Path(folder)):
                    failed.append(name)
    print(f"Failed: {', '.join(failed) or 'none'}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
