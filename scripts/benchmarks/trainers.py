"""Other trainers' layouts, beside `cp` and plain torch."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.converting import QUICK
from benchmarks.timing import Contender, compare, files_in, synced
from benchmarks.workshop import CKPT, Workshop

_CONCATENATE = """
import pathlib, sys, torch, torch.distributed.tensor
from safetensors.torch import save_file

files = sorted(pathlib.Path(sys.argv[1]).rglob("model_*.pt"), key=lambda file: int(file.stem.rpartition("_")[2]))
ranks = [torch.load(file, weights_only=False) for file in files]
save_file({name: torch.cat([rank.pop(name)._local_tensor for rank in ranks]) for name in list(ranks[0])}, sys.argv[2])
"""
_READ_METADATA = """
import os, sys, torch.distributed.checkpoint as dcp

kept = [dcp.FileSystemReader(path).read_metadata() for path in sys.argv[1:]]
os._exit(0)  # freeing it is not reading it
"""
_COUNT_CHUNKS = """
import sys, ckpt_cli
from ckpt_cli.core.layouts.dcp import stored

built, build = [], stored._chunk
stored._chunk = lambda name, *rest: built.append(name) or build(name, *rest)
ckpt_cli.open_checkpoint(sys.argv[1])
spare = sum(name.startswith("optimizer.") for name in built)
print(f"- chunks built to plan the weights: {len(built) - spare:,} of theirs, {spare:,} of the optimizer's (target: 0)")
"""


def _made(shop: Workshop, generator: str, *flags: object) -> Path:
    command = [sys.executable, Path(__file__).with_name(generator), shop.folder / "run", *map(str, flags)]
    subprocess.run(command, check=True)
    return shop.folder / "run"


def fsdp(shop: Workshop, *flags: object) -> None:
    """FSDP2 rank files, against loading and concatenating them with torch."""
    run = _made(shop, "make_fsdp_ranks.py", *flags)
    export, theirs = shop.export(run), shop.folder / "torch.safetensors"
    script = [sys.executable, "-c", _CONCATENATE, run]
    subprocess.run([*script, theirs], check=True, stderr=subprocess.DEVNULL)
    subprocess.run([CKPT, "diff-state", export, theirs, "--quiet"], check=True, stdout=subprocess.DEVNULL)
    theirs.unlink()
    copy, ours = shop.copy(export), shop.convert("ckpt, fp32 safetensors", run, "m.safetensors", QUICK)
    plain = Contender("`torch.load`, `cat`, `save_file`", [*script, shop.out / "m.safetensors"], [run], most_rounds=2)
    shop.race(f"{export.stat().st_size / 4e9:.2f} B parameters as FSDP2 rank files, warm cache", copy, ours, plain)
    compare("times the time of cp", ours, copy, "at most 1.3")
    compare("times as fast as plain torch", plain, ours)
    print(f"- peak memory: {ours.peak_mib:.0f} MiB (target: at most 100)")
    copy, ours = synced(shop.copy(export)), shop.convert("ckpt, fp32 safetensors", run, "m.safetensors")
    copy.most_rounds = ours.most_rounds = 3
    shop.race("The same, cold and synced", copy, ours, cold=True)
    compare("times the time of cp and sync", ours, copy, "at most 1.3")


def resize_fsdp(shop: Workshop, *flags: object) -> None:
    """verl's FSDP1 and FSDP2 rank files from 8 ranks to 6, optimizer included, against cp -r."""
    for form in ("fsdp1", "fsdp2"):
        run = _made(shop, "make_fsdp_ranks.py", "--layers", 7, "--moments", form, *flags)
        nbytes = sum(file.stat().st_size for file in files_in([run]))
        command = [CKPT, "restore", run, "--to", shop.out / "run", "--world-size", 6]
        copy, ours = synced(shop.copy(run)), Contender("ckpt, to 6 ranks", command, [run])
        copy.most_rounds = ours.most_rounds = 3
        title = f"{nbytes / 12e9:.2f} B parameters with Adam's moments ({nbytes / 1e9:.1f} GB), {form.upper()}"
        shop.race(f"{title}, cold and synced", copy, ours, cold=True)
        compare("times the time of cp -r and sync", ours, copy, "at most 1.2")
        print(f"- peak memory: {ours.peak_mib:.0f} MiB (target: at most 150)")
        shop.clear()


def megatron(shop: Workshop, *flags: object) -> None:
    """A mixture with 128 experts a layer, from Megatron's `torch_dist` to a folder for transformers, against cp -r."""
    run = _made(shop, "make_megatron_experts.py", *flags)
    nbytes = sum(file.stat().st_size for file in files_in([run]))
    copy, ours = synced(shop.copy(run)), Contender("`ckpt export`", [CKPT, "export", run, shop.out / "model"], [run])
    shop.race(
        f"{nbytes / 2e9:.2f} B parameters in bf16, with 128 experts a layer, cold and synced", copy, ours, cold=True
    )
    compare("times the time of cp -r and sync", ours, copy, "at most 1.2")
    print(f"- peak memory: {ours.peak_mib:.0f} MiB (target: at most 200)")


def dcp(shop: Workshop, *flags: object) -> None:
    """A distributed checkpoint with a tenth of the chunks of a 405 B Llama with Adam on 1,024 ranks."""
    run = _made(shop, "make_wide_dcp.py", *flags)
    ours = Contender("`ckpt inspect`", [CKPT, "inspect", run], [run], most_rounds=3)
    converting = replace(shop.convert("`ckpt convert-zero`", run, "m.safetensors", QUICK), most_rounds=1)
    theirs = Contender("torch's `read_metadata`", [sys.executable, "-c", _READ_METADATA, run], [run], most_rounds=3)
    start_up = Contender("torch's import alone", [sys.executable, "-c", _READ_METADATA], most_rounds=3)
    shop.race("A distributed checkpoint of many tiny chunks", ours, converting, theirs, start_up)
    compare("inspect, times the time of read_metadata", ours, theirs, "at most 0.8")
    print(f"- the same without torch's import: {ours.median / (theirs.median - start_up.median):.2f}x")
    compare("inspect, times the memory of read_metadata", ours, theirs, "at most 0.5", by="peak_mib")
    subprocess.run([sys.executable, "-c", _COUNT_CHUNKS, run], check=True)
