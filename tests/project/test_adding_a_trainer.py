"""The manual's recipe, followed in a copy of the package."""

import json
import re
import shutil
import subprocess
import sys

import torch
from safetensors.torch import load_file

from support import corpus
from support.whole_runs import aged, trained

COMMANDS = """
import json, sys
import ckpt_cli
from ckpt_cli.core.runs import in_progress
from support.cli import ckpt

assert ckpt_cli.__file__.startswith(sys.argv[1])
in_progress.LOOKS_APART_S = 0
print(json.dumps([(done.code, done.json) for done in (ckpt(*line.split(), "--json") for line in sys.argv[2:])]))
"""


def add_trainer(folder):
    trainers = shutil.copytree(corpus.ROOT / "ckpt_cli", folder / "ckpt_cli") / "core" / "trainers"
    section = (corpus.ROOT / "docs/architecture.md").read_text().partition("## Adding a trainer")[2]
    (trainers / "snap.py").write_text(re.search(r"```py\n(.*?)```", section, re.DOTALL)[1])
    head, start, entries = (trainers / "registry.py").read_text().partition("TRAINERS: list[Trainer] = [")
    (trainers / "registry.py").write_text(
        f"{head}from ckpt_cli.core.trainers.snap import Snap\n{start}Snap(),{entries}"
    )


def write_snap(folder, step):
    folder.mkdir(parents=True)
    saved = trained(step)
    torch.save(saved["model"], folder / "net.pt")
    torch.save(saved["optimizer"], folder / "adam.pt")
    torch.save({"batch": step}, folder / "loader.pt")
    (folder / "done.json").write_text(json.dumps({"step": step}))
    (folder.parent / "NEWEST").write_text(folder.name)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_one_module_and_one_entry_give_every_command_a_trainer(tmp_path):
    add_trainer(tmp_path)
    run = tmp_path / "run"
    for number in (1, 2, 3, 4):
        write_snap(run / f"snap{number}", 100 * number)
    (run / "snap1" / "notes.txt").write_text("Not the trainer's.")
    shutil.copytree(run, tmp_path / "healthy")
    shutil.copytree(run, tmp_path / "deleted")
    (run / "snap4" / "loader.pt").unlink()
    torch.save(trained(300)["model"], tmp_path / "model.pt")
    for name in ("run", "healthy", "deleted"):
        aged(tmp_path / name)
    lines = {
        "listed": "inspect run",
        "converted": "convert-zero healthy out.safetensors --strict",
        "all": "convert-zero healthy step-{step}.safetensors --all-tags --strict",
        "same": "diff-state run model.pt --tag-a snap3",
        "loads": "load-mismatch run/snap3 model.pt",
        "averaged": "average healthy --last 2 --output mean.safetensors",
        "copied": "restore run --to copy",
        "copy": "restore copy",
        "applied": "restore run --apply",
        "repaired": "inspect run",
        "slimmed": "prune healthy --keep-last 1 --apply",
        "after": "inspect healthy",
        "kept": "diff-state healthy/snap3 model.pt",
        "deleted": "prune deleted --keep-last 2 --delete --apply",
    }
    done = subprocess.run(
        [sys.executable, "-c", COMMANDS, str(tmp_path), *lines.values()], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    answers = dict(zip(lines, json.loads(done.stdout), strict=True))
    assert {name: report for name, (code, report) in answers.items() if code} == {}
    reports = {name: report for name, (_, report) in answers.items()}

    def states(name):
        return [(tag["step"], tag["state"]) for tag in reports[name]["tags"]]

    assert states("listed") == [(100, "resumable"), (200, "resumable"), (300, "resumable"), (400, "weights-only")]
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), trained(400)["model"])
    for step in (100, 200, 300, 400):
        corpus.assert_same_bits(load_file(tmp_path / f"step-{step}.safetensors"), trained(step)["model"])
    assert [each["step"] for each in reports["averaged"]["inputs"]] == [300, 400]

    assert (reports["copied"]["source"], reports["copy"]["global_steps"]) == ("run/snap3", 300)
    assert (reports["copy"]["level"], corpus.snapshot(tmp_path / "copy")) == ("full", corpus.snapshot(run / "snap3"))
    assert [action["kind"] for action in reports["applied"]["actions"]] == ["repoint", "set-aside"]
    assert ((run / "NEWEST").read_text(), reports["repaired"]["path"]) == ("snap3", "run/snap3/net.pt")

    assert states("after") == [(100, "weights-only"), (200, "weights-only"), (300, "weights-only"), (400, "resumable")]
    assert names_in(tmp_path / "healthy" / "snap2") == ["done.json", "loader.pt", "net.pt"]
    assert names_in(tmp_path / "deleted") == ["NEWEST", "snap1", "snap3", "snap4"]
    assert names_in(tmp_path / "deleted" / "snap1") == ["deleted_by_ckpt.json", "notes.txt"]
