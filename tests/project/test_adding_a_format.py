"""The manual's recipe for an output format, followed in a copy of the package."""

import json
import re
import shutil
import subprocess
import sys

import torch
from safetensors.torch import save_file

from support import corpus

COMMANDS = """
import json, sys
import ckpt_cli
from support.cli import ckpt

assert ckpt_cli.__file__.startswith(sys.argv[1])
print(json.dumps([(done.code, done.json) for done in (ckpt(*line.split(), "--json") for line in sys.argv[2:])]))
"""


def read_flat(path):
    header, _, rest = path.read_bytes().partition(b"\n")
    found = {}
    for name, (dtype, shape) in json.loads(header)["tensors"].items():
        nbytes = torch.empty(shape, dtype=getattr(torch, dtype)).nbytes
        found[name] = torch.frombuffer(bytearray(rest[:nbytes]), dtype=getattr(torch, dtype)).reshape(shape)
        rest = rest[nbytes:]
    assert not rest
    return found


def test_one_module_and_one_entry_give_every_command_a_format(tmp_path):
    writers = shutil.copytree(corpus.ROOT / "ckpt_cli", tmp_path / "ckpt_cli") / "core" / "writers"
    section = (corpus.ROOT / "docs/architecture.md").read_text().partition("## Adding an output format")[2]
    (writers / "flat.py").write_text(re.search(r"```py\n(.*?)```", section, re.DOTALL)[1])
    head, start, rest = (writers / "registry.py").read_text().partition("WRITERS: tuple[Writer, ...] = (")
    entries = rest.replace("\n)", "FlatWriter(),)", 1)
    (writers / "registry.py").write_text(f"{head}from ckpt_cli.core.writers.flat import FlatWriter\n{start}{entries}")

    states = {step: {"weight": torch.full((3, 2), step / 2), "bias": torch.arange(3.0) * step} for step in (2, 4)}
    (tmp_path / "run").mkdir()
    for step, state in states.items():
        save_file(state, tmp_path / "run" / f"step_{step}.safetensors")
    save_file({"weight": torch.full((2,), torch.nan)}, tmp_path / "nan.safetensors")
    lines = [
        "convert-zero run/step_4.safetensors half.flat --dtype bf16 --exclude bias",
        "convert-zero run all/{step}.flat --all-tags",
        "convert-zero run all/{step}.flat --all-tags",
        "average run --last 2 --output mean.flat",
        "load-mismatch run/step_2.safetensors run/step_4.safetensors --output loaded.flat",
        "convert-zero nan.safetensors nan.flat",
        "convert-zero run folder --format flat",
        "convert-zero run other.pt --format flat",
    ]
    done = subprocess.run(
        [sys.executable, "-c", COMMANDS, str(tmp_path), *lines], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    codes, reports = zip(*json.loads(done.stdout), strict=True)
    assert codes == (0, 0, 0, 0, 0, 2, 2, 2), reports
    assert reports[0]["format"] == "flat"
    assert [[each["state"] for each in report["outputs"]] for report in reports[1:3]] == [
        ["written"] * 2,
        ["up-to-date"] * 2,
    ]
    assert [report["error"]["kind"] for report in reports[5:]] == ["non-finite", "usage", "usage"]
    wanted = {
        "half.flat": {"weight": states[4]["weight"].bfloat16()},
        "all/2.flat": states[2],
        "all/4.flat": states[4],
        "mean.flat": {name: (states[2][name] + states[4][name]) / 2 for name in states[2]},
        "loaded.flat": states[2],
    }
    assert {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.flat")} == wanted.keys()
    for name, state in wanted.items():
        corpus.assert_same_bits(read_flat(tmp_path / name), state)
