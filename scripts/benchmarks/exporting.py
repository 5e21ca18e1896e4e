"""A mixture of experts under hub names, whose experts are split, beside the same under state-dict names."""

import sys

from benchmarks.converting import QUICK
from benchmarks.timing import Contender, compare
from benchmarks.workshop import Workshop


def experts(shop: Workshop, hidden: int = 1024) -> None:
    """Hub names against state-dict names, for a mixture of experts."""
    run = shop.checkpoint("run", "--experts", 64, "--hidden", hidden, "--layers", 17, "--no-moments")
    pairs = {
        dtype: [
            shop.convert(
                f"ckpt, {dtype}, {names} names", run, "m", QUICK, "--strict", "--dtype", dtype, "--names", names
            )
            for names in ("hub", "state-dict")
        ]
        for dtype in ("fp32", "bf16")
    }
    title = f"Qwen3-MoE of width {hidden:,} (1 B parameters at 1,024), 64 experts, 8 ranks, stage 3, warm cache"
    shop.race(title, *pairs["fp32"], *pairs["bf16"])
    for dtype, (hub, state_dict) in pairs.items():
        compare(f"{dtype}, times the time of state-dict names", hub, state_dict, "at most 1.1, within 100 MiB")


def checksum(shop: Workshop) -> None:
    """What the checksum in a safetensors output costs."""
    run = shop.checkpoint("run", "--no-moments")
    # Under another key, the writer's request for a checksum is only a note.
    start = "import ckpt_cli.core.writers.safetensors as w; w.CRC = {}; from ckpt_cli.commands.app import main; main()"
    for label, flags in (("fp32, synced", []), ("fp32, not synced", [QUICK]), ("bf16, synced", ["--dtype", "bf16"])):
        job = ["convert-zero", run, shop.out / "m.safetensors", *flags]
        summed, plain = (
            Contender(f"ckpt, {name}", [sys.executable, "-c", start.format(key), *job], [run])
            for name, key in (("with the checksum", "w.CRC"), ("without it", "'unused'"))
        )
        shop.race(f"1 B parameters, 8 ranks, stage 3, warm cache, {label}", summed, plain)
        compare("times the time without a checksum", summed, plain, "at most 1.05")


def experts_small(shop: Workshop) -> None:
    """The same at a quarter of the width, for a quick look."""
    experts(shop, 256)
