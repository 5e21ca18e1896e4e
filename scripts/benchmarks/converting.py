"""`convert-zero` and `inspect`, beside DeepSpeed's scripts and `cp`."""

import os
import sys

from benchmarks.timing import Contender, compare
from benchmarks.workshop import CKPT, Workshop

QUICK = "--no-fsync"


def _at_stage(shop: Workshop, stage: int) -> None:
    run = shop.checkpoint("run", "--stage", stage, "--no-moments")
    export = shop.export(run)
    fp32 = shop.convert("ckpt, fp32 safetensors", run, "m.safetensors", QUICK)
    synced = shop.convert("ckpt, fp32 safetensors, synced", run, "m.safetensors")
    torch = shop.convert("ckpt, fp32 torch", run, "m.pt", QUICK)
    halves = [
        shop.convert(f"ckpt, {dtype} safetensors", run, "m.safetensors", QUICK, "--dtype", dtype)
        for dtype in ("bf16", "fp16")
    ]
    copy = shop.copy(export)
    stock, stock_torch = shop.stock("zero_to_fp32.py", run, "--safe_serialization"), shop.stock("zero_to_fp32.py", run)
    stock_halves = [
        shop.stock("zero_to_torch.py", run, "--safe_serialization", "--dtype", dtype)
        for dtype in ("bfloat16", "float16")
    ]
    synced.most_rounds = 2
    shop.race(
        f"1 B parameters, 8 ranks, stage {stage}, warm cache",
        copy,
        fp32,
        torch,
        *halves,
        synced,
        stock,
        stock_torch,
        *stock_halves,
    )
    compare("fp32 safetensors, times as fast as zero_to_fp32.py", stock, fp32, "at least 5")
    compare("fp32 safetensors, times the time of cp", fp32, copy, "at most 1.3")
    compare("fp32 torch, times as fast as zero_to_fp32.py", stock_torch, torch, "at least 4")
    compare("bf16, times as fast as zero_to_torch.py", stock_halves[0], halves[0], "at least 3")
    compare("fp16, times as fast as zero_to_torch.py", stock_halves[1], halves[1], "at least 1.5")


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


def _beside_the_others(shop: Workshop, title: str, *flags: object, cold: bool = False) -> None:
    run = shop.checkpoint("run", "--no-moments", *flags)
    export = shop.export(run)
    contenders = [shop.copy(export), shop.convert("ckpt, fp32 safetensors", run, "m.safetensors", QUICK)]
    # The stock script holds the model twice. Running out of memory can take the whole machine down.
    if 2.5 * export.stat().st_size < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        contenders.append(shop.stock("zero_to_fp32.py", run, "--safe_serialization"))
    else:
        title += " (too large for zero_to_fp32.py in this machine's memory)"
    for each in contenders:
        each.most_rounds = min(each.most_rounds, 3)
    shop.race(title, *contenders, cold=cold)
    shop.clear()


def cold(shop: Workshop) -> None:
    """With the source dropped from the page cache before each run."""
    _beside_the_others(shop, "1 B parameters, 8 ranks, stage 3, cold cache", cold=True)


def sizes(shop: Workshop) -> None:
    """0.3 B against 3 B parameters. Needs 40 GB of disk."""
    _beside_the_others(shop, "0.3 B parameters, 8 ranks, stage 3", "--hidden", 1024, "--layers", 18)
    _beside_the_others(shop, "3 B parameters, 8 ranks, stage 3", "--layers", 56)


def wide(shop: Workshop) -> None:
    """8 against 1,024 ranks, with 700 tensors."""
    for ranks in (8, 1024):
        title = f"1 B parameters in 705 tensors, {ranks:,} ranks, stage 3"
        _beside_the_others(shop, title, "--hidden", 1024, "--layers", 78, "--ranks", ranks)


def planning(shop: Workshop) -> None:
    """How the time before the first byte grows with ranks and with tensors."""
    contenders = []
    for ranks, layers in ((128, 78), (1280, 78), (8, 1111), (8, 11111)):
        flags = ["--ranks", ranks, "--layers", layers, "--hidden", 16, "--vocab", 99, "--no-moments"]
        run, label = shop.checkpoint(f"run-{ranks}-{layers}", *flags), f"{ranks:,} ranks, {9 * layers + 3:,} tensors"
        contenders.append(shop.convert(f"{label}, `--dry-run`", run, "m.safetensors", "--dry-run"))
        contenders.append(shop.convert(f"{label}, converted", run, "m.safetensors", QUICK))
    for each in contenders:
        each.most_rounds = 2
    shop.race("Tiny tensors, stage 3", *contenders)
