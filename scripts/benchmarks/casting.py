"""What narrow types cost. Run as a program, it prints the table of our casts beside torch's."""

import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

from benchmarks.converting import QUICK
from benchmarks.timing import Contender, compare, race
from benchmarks.workshop import CKPT, Workshop

_NUMEL = 1 << 18
_CALLS = 200
_TURNS = 9
_SIZES = ("--hidden", 2048, "--layers", 17, "--vocab", 32_003)
OUTPUTS = {
    "fp32": ("m.safetensors", "--dtype", "fp32"),
    "bf16": ("m.safetensors", "--dtype", "bf16"),
    "fp16": ("m.safetensors", "--dtype", "fp16"),
    "Q8_0": ("m.gguf", "--quantize", "q8_0"),
    "FP8": ("model", "--quantize", "fp8-block"),
}


def llama(shop: Workshop) -> Path:
    """A run of 1 B parameters, with the config and the tokenizer that GGUF and FP8 need."""
    run = shop.checkpoint("run", *_SIZES, "--no-moments")
    maker = Path(__file__).with_name("make_large_tokenizer.py")
    subprocess.run([sys.executable, maker, run, *map(str, _SIZES)], check=True)
    return run


def export_to(output: str, run: Path, folder: Path, *more: object) -> Contender:
    name, *flags = OUTPUTS[output]
    return Contender(f"ckpt, {output}", [CKPT, "export", run, folder / name, *flags, *more], [run])


def casts(_: Workshop) -> None:
    """The rate of one thread's casts to bf16, fp16 and FP8."""
    # In a process of its own, so that torch's memory is not counted against our later children.
    subprocess.run([sys.executable, "-m", __name__], check=True)


def halves(shop: Workshop) -> None:
    """The user CPU time of bf16 and fp16 against fp32, from the cache to tmpfs (4 GB of it)."""
    run = shop.checkpoint("run", *_SIZES, "--no-moments")
    with tempfile.TemporaryDirectory(prefix="ckpt-benchmark-", dir="/dev/shm") as folder:
        out = Path(folder, "out")
        fp32, *others = (export_to(output, run, out, QUICK) for output in ("fp32", "bf16", "fp16"))
        race("1 B parameters, 8 ranks, stage 3, from the cache to tmpfs", [fp32, *others], out, shop.rounds)
    for each in others:
        words = f"{each.label}, user CPU time ({each.user:.2f} s), times that of fp32 ({fp32.user:.2f} s)"
        compare(words, each, fp32, "at most 1.15", by="user")


def quantized(shop: Workshop) -> None:
    """Q8_0 and FP8 against fp32, cold and synced."""
    run = llama(shop)
    fp32, *others = (export_to(output, run, shop.out) for output in ("fp32", "Q8_0", "FP8"))
    shop.race("1 B parameters, 8 ranks, stage 3, cold and synced", fp32, *others, cold=True)
    for each in others:
        compare(f"{each.label}, times the time of fp32", each, fp32, "at most 1.0")


def _print_table() -> None:
    import numpy as np
    import torch

    from ckpt_cli.core.data.casts import cast_into
    from ckpt_cli.core.data.kernels import narrow
    from ckpt_cli.core.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT16, FLOAT32

    def rates(*calls) -> list[float]:
        timers = [timeit.Timer(each, timer=time.thread_time) for each in calls]
        turns = [[timer.timeit(_CALLS) for timer in timers] for _ in range(_TURNS)]
        return [4 * _NUMEL * _CALLS / min(seconds) / 1e9 for seconds in zip(*turns, strict=True)]

    def row(dtype, target: float) -> None:
        out = torch.empty(_NUMEL, dtype=getattr(torch, dtype.name))
        raw, floats, bits = values.view(torch.uint8).numpy().data, values.numpy(), out.view(torch.uint8).numpy()
        small = bits.view(np.dtype(f"u{dtype.itemsize}"))

        def kernel() -> None:
            narrow(floats, small, dtype)

        whole = kernel if dtype is FLOAT8_E4M3 else lambda: cast_into(raw, FLOAT32, bits.data, dtype)
        ours, alone, theirs = rates(whole, kernel, lambda: out.copy_(values))
        print(f"| {dtype} | {ours:.1f} | {alone:.1f} | {theirs:.1f} | {ours / theirs:.2f}x | {target}x |", flush=True)

    torch.set_num_threads(1)
    values = torch.randn(_NUMEL) * 0.02
    print("\nGB/s of fp32, on one thread, in blocks of 1 MiB. ckpt's bf16 includes a scan for NaN and Inf\n")
    print("| To | ckpt | Its kernel alone | torch | ckpt over torch | Target |\n|---|--:|--:|--:|--:|--:|")
    for dtype, target in ((BFLOAT16, 0.8), (FLOAT16, 0.5), (FLOAT8_E4M3, 0.8)):
        row(dtype, target)


if __name__ == "__main__":
    _print_table()
