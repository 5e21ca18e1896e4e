"""Whole runs: listing many checkpoints, and averaging, drawing and pruning large ones."""

import os
import shutil
from pathlib import Path

from benchmarks.timing import Contender, compare, synced
from benchmarks.workshop import CKPT, Workshop


def listing(shop: Workshop) -> None:
    """inspect of 200 checkpoints of 64 ranks, against one."""
    one = shop.checkpoint("one", "--ranks", 64, "--hidden", 64, "--layers", 32, "--vocab", 999, "--step", 200)
    many = shutil.copytree(one, shop.folder / "many")
    for step in range(1, 200):
        shutil.copytree(one / "global_step200", many / f"global_step{step}", copy_function=os.link)
    alone, all_of_them = (Contender(f"`ckpt inspect`, {run.name}", [CKPT, "inspect", run]) for run in (one, many))
    shop.race("One checkpoint of 64 ranks, and 200", alone, all_of_them)
    compare("200, times the time of one", all_of_them, alone, "at most 3")
    shop.compare_with_other(all_of_them, "at most 1")


def _run_of(shop: Workshop, count: int, *flags: object) -> Path:
    run = shop.folder / "run"
    for step in range(1, count + 1):
        shop.checkpoint("run", "--step", step, "--seed", step, *flags)
    return run


def series(shop: Workshop) -> None:
    """average and --history of five 1 B checkpoints, cold and synced. Needs 30 GB of disk."""
    run = _run_of(shop, 5, "--no-moments")
    shards = sorted(run.rglob("*optim_states.pt"))
    first = [each for each in shards if each.parent.name == "global_step1"]
    average = Contender("`ckpt average`", [CKPT, "average", run, "--last", 5, "-o", shop.out / "m.safetensors"], [run])
    history = Contender("`ckpt inspect --history`", [CKPT, "inspect", run, "--history"], [run])
    cat = Contender("`cat` of all five", ["cat", *shards], [run])
    script = 'cp -t "$0" "${@:1:8}" && cat "${@:9}"'
    copy = synced(Contender("`cp` of one, `cat` of four", ["bash", "-c", script, shop.out, *first, *shards[8:]], [run]))
    for each in (average, history, cat, copy):
        each.most_rounds = 3
    shop.race("Five checkpoints of 1 B parameters, 8 ranks, stage 3, cold", average, copy, history, cat, cold=True)
    compare("average, times the time of cat and cp", average, copy, "at most 2, within 150 MiB")
    compare("history, times the time of cat", history, cat, "at most 2, within 150 MiB")


def pruning(shop: Workshop) -> None:
    """Verifying the newer of two checkpoints and slimming the older, cold."""
    run = _run_of(shop, 2, "--layers", 7)
    for path in run.rglob("*"):
        os.utime(path, (0, 0))  # or prune would wait to see whether they still grow
    command = [CKPT, "prune", shop.out / "run", "--keep-last", 1, "--apply"]

    def prepare() -> None:
        shutil.copytree(run / "global_step2", shop.out / "run" / "global_step2", copy_function=os.link)
        shutil.copytree(run / "global_step1", shop.out / "run" / "global_step1")

    ours = Contender("`ckpt prune --keep-last 1 --apply`", command, [shop.out], most_rounds=3, prepare=prepare)
    cat = Contender("`cat` of both", ["cat", *run.rglob("*.pt")], [run], most_rounds=3)
    # prune reads as much as both hold: the newer in full, the older's weights twice, and their copy. It also writes.
    script = 'for file; do dd if="$file" bs=16M iflag=direct status=none; done'
    direct = Contender("`dd iflag=direct` of both", ["sh", "-ec", script, "sh", *cat.command[1:]], [run], most_rounds=3)
    shop.race("Two checkpoints of 0.49 B parameters with moments (5.9 GB each), cold", ours, cat, direct, cold=True)
    compare("times the time of cat", ours, cat, "at most 1.2")
    compare("times the time of dd, which does not fill the cache", ours, direct)
