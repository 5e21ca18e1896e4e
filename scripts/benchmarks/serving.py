"""GGUF in one pass, beside `convert-zero` followed by llama.cpp's converter."""

import shlex
import subprocess
import sys
from pathlib import Path

from benchmarks.converting import QUICK
from benchmarks.timing import Contender, compare
from benchmarks.workshop import CKPT, Workshop

_TYPES = {"bf16": ("--dtype", "bf16"), "q8_0": ("--quantize", "q8_0")}
# The converter knows a tokenizer by a hash of its ids, and so refuses a generated one. This names its pre-tokenizer.
_CONVERT = """
import os, runpy, sys
sys.argv.pop(0)
sys.path[:0] = [os.path.dirname(sys.argv[0]), os.path.join(os.path.dirname(sys.argv[0]), "gguf-py")]
converter = runpy.run_path(sys.argv[0])
text_model = converter.get("TextModel") or sys.modules["conversion.base"].TextModel
text_model.get_vocab_base_pre = lambda self, tokenizer: "qwen2"
converter["main"]()
"""


def _run(shop: Workshop, layers: int) -> Path:
    sizes = ("--hidden", 2048, "--layers", layers, "--vocab", 150_000)
    run = shop.checkpoint("run", *sizes, "--no-moments")
    maker = Path(__file__).with_name("make_large_tokenizer.py")
    subprocess.run([sys.executable, maker, run, *map(str, sizes)], check=True)
    return run


def _ours(shop: Workshop, run: Path) -> dict[str, Contender]:
    return {
        name: Contender(
            f"ckpt, {name}", [CKPT, "export", run, shop.out / "m.gguf", QUICK, *flags], [run], most_rounds=3
        )
        for name, flags in _TYPES.items()
    }


def _longer_way(shop: Workshop, run: Path, name: str) -> Contender:
    folder = shop.out / "folder"
    first = [CKPT, "convert-zero", run, folder, QUICK, "--dtype", "bf16"]
    second = [sys.executable, "-c", _CONVERT, shop.converter, folder, "--outtype", name, "--outfile", folder / "m.gguf"]
    script = " && ".join(shlex.join(map(str, each)) for each in (first, second))
    return Contender(f"`convert-zero`, then the converter, {name}", ["sh", "-c", script], [run], most_rounds=1)


def gguf(shop: Workshop) -> None:
    """GGUF in bf16 and Q8_0, at 1 B and 3 B parameters. With --converter, against llama.cpp's converter."""
    run = _run(shop, layers=8)
    ours = _ours(shop, run)
    theirs = {name: _longer_way(shop, run, name) for name in _TYPES if shop.converter}
    shop.race(
        "1 B parameters, 150,000 tokens, 8 ranks, stage 3, warm cache, not synced", *ours.values(), *theirs.values()
    )
    for name, other in theirs.items():
        compare(f"{name}, times as fast as the longer way", other, ours[name], "at least 3, within 250 MiB")
    shop.clear()
    larger = _ours(shop, _run(shop, layers=47))
    for each in larger.values():
        each.most_rounds = 1
    shop.race("The same with 3 B parameters", *larger.values())
    for name, each in larger.items():
        compare(f"{name}, times the memory at 1 B", each, ours[name], "about 1", by="peak_mib")
