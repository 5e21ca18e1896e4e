#!/usr/bin/env python3
"""Store checkpoints that a release has slimmed, which later code must open.

    mkdir /tmp/release && git archive abd4c46 ckpt_cli | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release:$PWD/tests \\
        python tests/generators/make_slimmed_samples.py tests/compatibility/abd4c46/slimmed
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch

import ckpt_cli
from support import corpus, whole_runs


def main(out):
    for case in ("z3-bf16-w2-client-state", "dcp-fsdp2-w2", "lightning-z2-plain"):
        with tempfile.TemporaryDirectory() as scratch:
            run = whole_runs.twice(case, Path(scratch))
            ckpt_cli.prune(run, keep_last=1, apply=True)
            shutil.copytree(
                corpus.only(run, "slimmed*.pt").parent,
                out / case,
                ignore=lambda _, names: [name for name in names if not name.startswith("slimmed")],
            )
    with tempfile.TemporaryDirectory() as scratch:
        run = whole_runs.tags(Path(scratch), (1, 2))
        for path in run.glob("global_step1/*model_states.pt"):
            corpus.edit(path, lambda saved: saved.update(ema={"a.weight": torch.rand(4)}))
        ckpt_cli.prune(whole_runs.aged(run), keep_last=1, apply=True)
        shutil.copytree(run / "global_step1", out / "ema")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
