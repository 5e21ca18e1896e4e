"""The manual's recipe, followed in a copy of the package."""

import json
import re
import shutil
import subprocess
import sys

import torch
from safetensors.torch import load_file

from support import corpus
from support.small_models import Net

COMMANDS = """
import json, sys
import ckpt_cli
from support.cli import ckpt

assert ckpt_cli.__file__.startswith(sys.argv[1])
print(json.dumps([(done.code, done.json) for done in (ckpt(*line.split(), "--json") for line in sys.argv[2:])]))
"""


def write_raw(folder, state):
    folder.mkdir(parents=True)
    (folder / "tensors.json").write_text(json.dumps({name: each.shape for name, each in state.items()}))
    for name, each in state.items():
        (folder / f"{name}.f32").write_bytes(corpus.raw_bytes(each))


def test_one_module_and_one_entry_give_all_five_commands_a_layout(tmp_path):
    layouts = shutil.copytree(corpus.ROOT / "ckpt_cli", tmp_path / "ckpt_cli") / "core" / "layouts"
    section = (corpus.ROOT / "docs/architecture.md").read_text().partition("## Adding a layout")[2]
    module = re.search(r"```py\n(.*?)```", section, re.DOTALL)[1]
    (layouts / "raw.py").write_text(module)
    head, start, entries = (layouts / "registry.py").read_text().partition("LAYOUTS: list[Layout] = [")
    (layouts / "registry.py").write_text(f"{head}from ckpt_cli.core.layouts.raw import Raw\n{start}Raw(),{entries}")

    states = {step: {name: each.float() for name, each in Net().state_dict().items()} for step in (5, 10, 15)}
    for step, state in states.items():
        write_raw(tmp_path / "run" / f"step_{step}", state)
    (tmp_path / "run/step_15/embed.weight.f32").write_bytes(b"")
    torch.save(states[10], tmp_path / "model.pt")
    lines = [
        "inspect run --tag step_10 --verify --stats",
        "inspect run",
        "convert-zero run/step_10 out.safetensors --strict",
        "diff-state run/step_10 model.pt",
        "diff-state run/step_5 run/step_10",
        "load-mismatch run/step_10 model.pt",
        "restore run --to copy",
        "diff-state copy model.pt",
    ]
    done = subprocess.run(
        [sys.executable, "-c", COMMANDS, str(tmp_path), *lines], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    codes, reports = zip(*json.loads(done.stdout), strict=True)
    assert codes == (0, 1, 0, 0, 1, 0, 0, 0), [each.get("problems") or each.get("error") for each in reports]
    assert reports[0]["layout"] == "raw"
    assert [not tag["problems"] for tag in reports[0]["tags"]] == [True, True, False]
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), states[10])
    assert (reports[6]["source"], reports[6]["global_steps"]) == ("run/step_10", 10)
