"""`restore --world-size` beside `ds_to_universal` and `cp -r`."""

import sys

from benchmarks.timing import Contender, compare
from benchmarks.workshop import CKPT, Workshop


def resize(shop: Workshop) -> None:
    """8 ranks to 6, optimizer included, against ds_to_universal."""
    # Half of 1 B, so that the source and the output both fit in the page cache of a 24 GB machine.
    run = shop.checkpoint("run", "--layers", 7)
    ours = Contender(
        "ckpt, to 6 ranks", [CKPT, "restore", run, "--to", shop.out / "run", "--world-size", 6, "--no-fsync"], [run]
    )
    folders = ["--input_folder", run / "global_step100", "--output_folder", shop.out / "universal"]
    command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", *folders]
    stock, copy = Contender("`ds_to_universal`", command, [run], most_rounds=2), shop.copy(run)
    shop.race("0.49 B parameters with Adam's moments (5.9 GB), 8 ranks, stage 3", copy, ours, stock)
    compare("times as fast as ds_to_universal", stock, ours, "at least 4")
    compare("times the time of cp -r", ours, copy, "at most 1.5")
