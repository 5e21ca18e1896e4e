"""`diff-state` beside `cat`, and `load-mismatch` beside listing the keys."""

import subprocess

from benchmarks.timing import Contender, compare
from benchmarks.workshop import CKPT, Workshop


def diff(shop: Workshop) -> None:
    """diff-state against reading as many bytes."""
    run, other = shop.checkpoint("run", "--no-moments"), shop.checkpoint("other", "--no-moments", "--seed", 1)
    export = shop.export(run)
    cat = Contender("`cat` of as many bytes", ["cat", *run.rglob("*optim_states.pt"), export], [run, export])
    same = Contender("ckpt, a ZeRO folder against its export", [CKPT, "diff-state", run, export], [run, export])
    apart = Contender("ckpt, every value differs", [CKPT, "diff-state", run, other], [run, other], exit_code=1)
    shop.race("1 B parameters on each side, 8 ranks, stage 3", cat, same, apart)
    compare("identical, times the time of cat", same, cat, "at most 2")
    compare("all different, times the time of cat", apart, cat, "at most 4")


def keys(shop: Workshop) -> None:
    """Matching 100,000 keys through a rename, against listing them."""
    run = shop.checkpoint("run", "--ranks", 1, "--layers", 11111, "--hidden", 4, "--vocab", 9, "--no-moments")
    plain, renamed = shop.export(run), shop.folder / "renamed.safetensors"
    subprocess.run([CKPT, "convert-zero", plain, renamed, "--rename", r"\.layers\.=.blocks.", "--quiet"], check=True)
    listing = Contender("`ckpt inspect --json`", [CKPT, "inspect", plain, "--json"], most_rounds=3)
    matching = Contender(
        "`ckpt load-mismatch --json`", [CKPT, "load-mismatch", renamed, plain, "--json"], exit_code=1, most_rounds=3
    )
    shop.race("100,002 keys, one renamed segment", listing, matching)
    compare("matching, times the time of listing", matching, listing, "under 5")
    shop.compare_with_other(matching, "at most 1")
