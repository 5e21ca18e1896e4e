"""Times whole processes side by side on generated checkpoints, which are deleted afterwards. Linux only."""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks import (
    casting,
    comparing,
    converting,
    exporting,
    merging,
    quantizing,
    resizing,
    runs,
    scaling,
    serving,
    storage,
    trainers,
    unpickling,
)
from benchmarks.workshop import Workshop

SUITES = {
    suite.__name__: suite
    for suite in (
        *(storage.cold, storage.wide, storage.remote, storage.tensors, storage.commands),
        *(converting.stage2, converting.stage3, converting.inspect, converting.sizes, casting.casts),
        *(converting.inspect_small, unpickling.unpickler),
        serving.gguf,
        *(runs.listing, runs.series, runs.pruning),
        *(comparing.diff, comparing.keys, resizing.resize, merging.lora, merging.lora_small),
        *(quantizing.fp8, quantizing.fp8_small, casting.halves, casting.quantized, scaling.threads),
        *(
            exporting.experts,
            exporting.experts_small,
            exporting.checksum,
            trainers.fsdp,
            trainers.megatron,
            trainers.resize_fsdp,
            trainers.dcp,
        ),
    )
}


def main() -> None:
    listing = "suites:\n" + "\n".join(f"  {name:10} {suite.__doc__}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        "scripts/benchmark", description=__doc__, epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="by default, all")
    parser.add_argument("--folder", type=Path, help="where to work; by default, the temporary folder")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--beside", type=Path, metavar="CKPT", help="another ckpt program, to run each command too")
    parser.add_argument("--converter", type=Path, metavar="PATH", help="llama.cpp's convert_hf_to_gguf.py, for `gguf`")
    args = parser.parse_args()
    if unknown := set(args.suites) - SUITES.keys():
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    os.environ["DS_ACCELERATOR"] = "cpu"
    for name in args.suites or SUITES:
        with tempfile.TemporaryDirectory(prefix="ckpt-benchmark-", dir=args.folder) as folder:
            SUITES[name](Workshop(Path(folder), args.rounds, args.beside, args.converter))


main()
