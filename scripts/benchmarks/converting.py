"""`convert-zero` and `inspect`, beside DeepSpeed's scripts and `cp`."""

import sys

from benchmarks.timing import Contender, compare
from benchmarks.workshop import CKPT, Workshop

QUICK = "--no-fsync"


def _at_stage(shop: Workshop, stage: int) -> None:
    run = shop.checkpoint("run", "--stage", stage, "--no-moments")
    export = shop.export(run)
    fp32 = shop.convert("ckpt, fp32 safetensors", run, "m.safetensors", QUICK)
    torch = shop.convert("ckpt, fp32 torch", run, "m.pt", QUICK)
    halves = [
        shop.convert(f"ckpt, {dtype} safetensors", run, "m.safetensors", QUICK, "--dtype", dtype)
        for dtype in ("bf16", "fp16")
    ]
    copy = shop.copy(export)
    stock = shop.stock("zero_to_fp32.py", run, "--safe_serialization")
    stock_half = shop.stock("zero_to_torch.py", run, "--safe_serialization", "--dtype", "bfloat16")
    title = f"1 B parameters, 8 ranks, stage {stage}, warm cache, not synced"
    shop.race(title, copy, fp32, torch, *halves, stock, stock_half)
    compare("fp32 safetensors, times as fast as zero_to_fp32.py", stock, fp32, "at least 5")
    compare("fp32 safetensors, times the time of cp", fp32, copy, "at most 1.3")
    compare("bf16, times as fast as zero_to_torch.py", stock_half, halves[0], "at least 3")


def stage2(shop: Workshop) -> None:
    """Every output format and dtype, from stage 2."""
    _at_stage(shop, 2)


def stage3(shop: Workshop) -> None:
    """Every output format and dtype, from stage 3."""
    _at_stage(shop, 3)


def inspect(shop: Workshop) -> None:
    """inspect against importing torch."""
    run = shop.checkpoint("run", "--no-moments")
    ours = Contender("`ckpt inspect`", [CKPT, "inspect", run], [run])
    verify = Contender("`ckpt inspect --verify`", [CKPT, "inspect", run, "--verify"], [run])
    torch = Contender('`python -c "import torch"`', [sys.executable, "-c", "import torch"])
    shop.race("1 B parameters, 8 ranks, stage 3", ours, verify, torch)
    compare("inspect, times the time of importing torch", ours, torch, "at most 0.33")


def inspect_small(shop: Workshop) -> None:
    """inspect of a small run, which is mostly start-up. Give --beside the last release."""
    run = shop.checkpoint("run", "--hidden", 64, "--layers", 16, "--vocab", 99)
    ours = Contender("`ckpt inspect`", [CKPT, "inspect", run], [run])
    shop.race("147 small tensors with Adam's moments, 8 ranks, stage 3", ours)
    shop.compare_with_other(ours, "at most 1")


def sizes(shop: Workshop) -> None:
    """0.3 B against 3 B parameters, cold and synced. Needs 25 GB of disk."""
    runs = {
        "0.3 B": shop.checkpoint("small", "--no-moments", "--hidden", 1024, "--layers", 18),
        "3 B": shop.checkpoint("large", "--no-moments", "--layers", 56),
    }
    contenders = [shop.convert(f"{size} parameters", run, "m.safetensors") for size, run in runs.items()]
    for each in contenders:
        each.most_rounds = 2
    shop.race("8 ranks, stage 3, cold and synced", *contenders, cold=True)
