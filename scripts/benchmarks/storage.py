"""ckpt against the storage itself: cold, synced, wide, remote, and with many tensors."""

import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.converting import QUICK
from benchmarks.timing import Contender, compare, synced
from benchmarks.workshop import CKPT, Workshop


def cold(shop: Workshop) -> None:
    """The default command on a cold cache, beside dd, cp and zero_to_fp32.py."""
    run = shop.checkpoint("run", "--no-moments")
    export = shop.export(run)
    ours, half = (shop.convert(f"ckpt, {d}", run, "m.safetensors", "--dtype", d) for d in ("fp32", "bf16"))
    flags = ["bs=16M", "iflag=direct", "oflag=direct", "conv=fsync"]
    dd = Contender(f"`dd {' '.join(flags)}`", ["dd", f"if={export}", f"of={shop.out / 'copy'}", *flags], [export])
    copy, stock = synced(shop.copy(export)), synced(shop.stock("zero_to_fp32.py", run, "--safe_serialization"))
    shop.race("1 B parameters, 8 ranks, stage 3, cold and synced", ours, half, dd, copy, stock, cold=True)
    compare("times the time of dd", ours, dd, "at most 1.2")
    compare("times the time of cp and sync", ours, copy, "at most 1.0")
    compare("times the CPU time of cp and sync", ours, copy, "at most 1.25", by="cpu")
    compare("times as fast as zero_to_fp32.py", stock, ours)


def wide(shop: Workshop, *flags: object) -> None:
    """1,024 ranks against 8, with 705 tensors."""
    shape = ("--no-moments", "--hidden", 1024, "--layers", 78, *flags)
    runs = {ranks: shop.checkpoint(f"run-{ranks}", *shape, "--ranks", ranks) for ranks in (8, 1024)}
    few, many = (shop.convert(f"ckpt, {ranks:,} ranks", run, "m.safetensors", QUICK) for ranks, run in runs.items())
    shop.race("1 B parameters in 705 tensors, stage 3, warm cache, not synced", few, many)
    compare("1,024 ranks, times the time of 8", many, few, "at most 1.3")


def remote(shop: Workshop) -> None:
    """From a model of an object store, against a warm disk."""
    run = shop.checkpoint("run", "--no-moments")
    near = shop.convert("ckpt, from a warm disk", run, "m.safetensors", QUICK)
    program = [sys.executable, Path(__file__).with_name("slow_store.py"), "convert-zero", f"slow://{run}"]
    far = Contender("ckpt, at 30 ms and 50 MB/s a request", [*program, *near.command[3:]], [run])
    shop.race("1 B parameters, 8 ranks, stage 3, not synced", near, far)
    compare("times the time from a warm disk", far, near, "at most 2, within 300 MiB")


def tensors(shop: Workshop) -> None:
    """Converting and resizing 25,000 and 100,000 tiny tensors."""
    converted, resized = [], []
    for layers in (2778, 11111):
        run = shop.checkpoint(f"run-{layers}", "--layers", layers, "--hidden", 16, "--vocab", 99)
        label = f"{9 * layers + 3:,} tensors"
        converted.append(replace(shop.convert(f"converting {label}", run, "m.safetensors"), most_rounds=3))
        command = [CKPT, "restore", run, "--to", shop.out / "run", "--world-size", 6]
        resized.append(Contender(f"resizing {label} to 6 ranks", command, [run], most_rounds=1))
    shop.race("Tiny tensors with Adam's moments, 8 ranks, stage 3", *converted, *resized)
    compare("converting four times as many, times the time", *reversed(converted), "linear, within 200 MiB")
    compare("resizing four times as many, times the time", *reversed(resized), "linear, within 400 MiB")
    shop.compare_with_other(converted[-1], "at most 0.5")
    shop.compare_with_other(resized[-1], "at most 0.25")


def commands(shop: Workshop) -> None:
    """The other commands, cold and synced."""
    run = shop.checkpoint("run", "--layers", 7)
    export, tag = shop.export(run), run / "global_step100"
    contenders = [
        Contender("`inspect --verify`", [CKPT, "inspect", run, "--verify"], [run]),
        Contender("`diff-state` against its export", [CKPT, "diff-state", run, export], [run, export]),
        Contender("`restore --world-size 6`", [CKPT, "restore", run, "--to", shop.out / "r", "--world-size", 6], [run]),
        Contender("`cat` of the checkpoint", ["cat", *tag.iterdir()], [run]),
        synced(shop.copy(run)),
    ]
    shop.race("0.49 B parameters with moments (5.9 GB), 8 ranks, stage 3, cold and synced", *contenders, cold=True)
