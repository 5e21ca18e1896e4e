#!/usr/bin/env python3
"""Store what a release offers and writes, for `tests/compatibility` to hold later code to.

    mkdir /tmp/release && git archive ea8fd22 ckpt_cli docs README.md | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release:$PWD/tests:$PWD/tests/generators \\
        python tests/generators/make_compatibility_samples.py tests/compatibility/ea8fd22

Run it in the test environment. The samples of a release are never made with later code.
"""

import ast
import contextlib
import inspect
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path
from typing import get_args

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", COLUMNS="80")

import torch

import ckpt_cli
from support import compatibility, corpus, whole_runs
from support.cli import ckpt
from support.ranks import run_ranks

PACKAGE = Path(ckpt_cli.__file__).parent
PAGES = [page for page in sorted(PACKAGE.parent.glob("**/*.md")) if page.name != "architecture.md"]
MANUAL = "\n".join(page.read_text() for page in PAGES)
CODE = " ".join(re.findall(r"```.*?```|`[^`\n]+`", MANUAL, re.DOTALL))
WORDS = set(re.findall(r"\w+", CODE)) | {word.lstrip("-").replace("-", "_") for word in re.findall(r"[\w-]+", CODE)}
IS_FIRST_RELEASE = not hasattr(ckpt_cli, "prune")
COMMANDS = ("inspect", "convert", "diff", "restore", "average", "prune")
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
    """Those that the manual names, of the texts that stand first in a call of an error class or of Problem."""
    found = set(INDIRECT_KINDS)
    for node in (node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Call) and node.args and ast.unparse(node.func) in PROBLEM_CLASSES:
            first = node.args[0]
            choices = [first.body, first.orelse] if isinstance(first, ast.IfExp) else [first]
            found.update(each.value for each in choices if isinstance(each, ast.Constant))
    if not IS_FIRST_RELEASE:
        found.update(get_args(compatibility.public("core.kinds.ProblemKind")))
    return sorted(kind for kind in found if f"`{kind}`" in MANUAL)


def names():
    """The names that the manual shows, and how each function may be called. It shows no record being built."""
    found = {name: {} for name in ckpt_cli.__all__ if name in WORDS}
    functions = [name for name in found if inspect.isfunction(compatibility.public(name))]
    functions += ["Restorer", "Restorer.step", "Restorer.save"]
    if not IS_FIRST_RELEASE:
        drop_ins = [name for name in dir(compatibility.public("zero_to_fp32")) if "zero_checkpoint" in name]
        functions += ["Checkpoint.read", *(f"zero_to_fp32.{name}" for name in drop_ins)]
    return found | {name: call_of(name) for name in functions}


def call_of(name):
    parameters = inspect.signature(compatibility.public(name)).parameters.values()
    positional = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    keywords = [each for each in parameters if each.kind is each.KEYWORD_ONLY and each.name in WORDS]
    # A command's defaults show in its results.
    with_defaults = positional if name in COMMANDS else positional + keywords
    return {
        "positional": [each.name for each in positional],
        "keywords": [each.name for each in keywords],
        "defaults": {each.name: repr(each.default) for each in with_defaults if each.default is not each.empty},
    }


def examples():
    """The Python examples that run by themselves, and need no launcher."""
    blocks = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES}
    return {page: [each for each in found if "deepspeed" not in each] for page, found in blocks.items() if found}


def store_slimmed(out):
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


def store_files():
    """Fills `stored`, and returns how the two training runs go on after their last save."""
    for line in OUTPUTS:
        ckpt(*shlex.split(line)).expect(0)
    if not IS_FIRST_RELEASE:
        store_slimmed(Path("stored/slimmed"))
        ckpt("average", "tags", "--last", 2, "--output", "stored/average.safetensors").expect(0)
        for line in compatibility.ALL_TAGS:
            assert compatibility.convert_all_tags(line) == {"written"}, line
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
    lines, calls = compatibility.INVOCATIONS, compatibility.CALLS
    if not IS_FIRST_RELEASE:
        lines, calls = lines + compatibility.LATER_INVOCATIONS, calls | compatibility.LATER_CALLS
        write(out / "examples.json", examples())
    write(out / "names.json", names())
    write(out / "flags.json", compatibility.flags())
    write(out / "kinds.json", {"problems": problem_kinds()})
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        compatibility.lay_out(Path(folder))
        write(out / "invocations.json", {line: compatibility.invoke(line) for line in lines})
        write(out / "returned.json", {name: compatibility.returned(name) for name in calls})
        write(out / "training.json", store_files())
        shutil.copytree("stored", out / "stored")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
