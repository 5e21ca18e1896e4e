"""A mixture of experts under hub names, whose experts are split, beside the same under state-dict names."""

from benchmarks.converting import QUICK
from benchmarks.timing import compare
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


def experts_small(shop: Workshop) -> None:
    """The same at a quarter of the width, for a quick look."""
    experts(shop, 256)
