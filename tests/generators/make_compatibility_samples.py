#!/usr/bin/env python3
"""Store what a release offers and writes, for `tests/compatibility` to hold later code to.

    mkdir /tmp/release && git archive ea8fd22 ckpt_cli | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release:$PWD/tests:$PWD/tests/generators \\
        python tests/generators/make_compatibility_samples.py tests/compatibility/ea8fd22

Run it in the test environment. The samples of a release are never made with later code.
"""

import ast
import contextlib
import json
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", COLUMNS="80")

import torch

import ckpt_cli
from support import compatibility, corpus
from support.cli import ckpt
from support.ranks import run_ranks

PACKAGE = Path(ckpt_cli.__file__).parent
OUTPUTS = """
convert-zero z2 stored/model.safetensors
convert-zero z2 stored/model.pt
convert-zero z2 stored/safetensors-shards --max-shard-size 2KB
convert-zero z2 stored/torch-shards --max-shard-size 2KB --format torch
convert-zero lightning stored/lightning.ckpt
convert-zero lora stored/adapter --format peft
restore z2 --to stored/resized --world-size 2 --stage 3
""".strip().splitlines()

# These reach their error through a variable or a helper, so `problem_kinds` does not see them.
INDIRECT_KINDS = [
    *("config-unknown", "datastates", "expert-parallel", "io", "mics", "nebula", "not-deepspeed", "nvme-offload"),
    *("optimizer-state", "round-robin", "stage-change", "sub-group-size", "taken-as-frozen", "tp-rules-needed"),
    *("universal", "worker-failed"),
]
PROBLEM_CLASSES = ("CkptError", "DamagedError", "UnsupportedError", "StrictError", "Problem")


def problem_kinds():
    """The texts that stand first in a call of an error class or of Problem."""
    found = set()
    for node in (node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Call) and node.args and ast.unparse(node.func) in PROBLEM_CLASSES:
            first = node.args[0]
            choices = [first.body, first.orelse] if isinstance(first, ast.IfExp) else [first]
            found.update(each.value for each in choices if isinstance(each, ast.Constant))
    return sorted(found | set(INDIRECT_KINDS))


def store_files():
    """Fills `stored`, and returns how the two training runs go on after their last save."""
    for line in OUTPUTS:
        ckpt(*shlex.split(line)).expect(0)
    state = compatibility.small_model().state_dict()
    for step, dtype in ((1, None), (2, torch.bfloat16)):
        extra = ckpt_cli.object_to_tensor({"seen": {step}, "name": b"x"})
        ckpt_cli.save({"model": state, "global_step": step, "extra": extra}, "stored/save/restore.pt", dtype=dtype)
    loop = compatibility.restorer_loop
    loop("stored/restorer-torch", 4)
    run_ranks(loop, "stored/restorer-engine", 4, 2, folder=".")
    for script in Path("stored").rglob("*.py"):  # DeepSpeed copies its own in
        script.unlink()
    return {"torch": loop("whole", 7), "engine": run_ranks(loop, "whole-engine", 7, 2, folder=".")}


def write(path, records):
    """One record a line."""
    lines = (f"{json.dumps(name)}: {json.dumps(record, separators=(',', ':'))}" for name, record in records.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(out):
    if PACKAGE.parent == corpus.ROOT:
        sys.exit("This is the working tree's ckpt_cli. Put the release first on PYTHONPATH.")
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    write(out / "exported.json", compatibility.exported())
    write(out / "flags.json", compatibility.flags())
    write(out / "kinds.json", {"problems": problem_kinds()})
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        compatibility.lay_out(Path(folder))
        write(out / "invocations.json", {line: compatibility.invoke(line) for line in compatibility.INVOCATIONS})
        write(out / "returned.json", {name: compatibility.shown(call()) for name, call in compatibility.CALLS.items()})
        write(out / "training.json", store_files())
        shutil.copytree("stored", out / "stored")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
