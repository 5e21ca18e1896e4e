"""The manual's examples run, and its links lead somewhere."""

import os
import re
import shlex
import shutil
import subprocess
from typing import get_args

import pytest
import torch
from safetensors.torch import load_file, save_file

from ckpt_cli.core.kinds import NOTES, REFUSALS, WARNINGS, ProblemKind
from support import corpus
from support.cli import ckpt
from support.ranks import free_port

PAGES = [corpus.ROOT / "README.md", corpus.ROOT / "CHANGELOG.md", *sorted((corpus.ROOT / "docs").glob("*.md"))]
RUNS = {
    "deepspeed": "z2-bf16-w2-three-tags",
    "crashed": "z2-bf16-w2-three-tags",
    "trainer": "hf-llama-z3",
    "accelerate": "hf-accelerate-z3",
    "lora": "hf-lora-z3",
    "lightning": "lightning-z2",
    "fsdp": "dcp-fsdp2-w3-nested",
    "accelerate-fsdp": "trainers/accelerate-ranks",
    "hf-shards": "trainers/hub-shards",
    "verl": "trainers/verl-fsdp2",
    "megatron": "trainers/megatron-ranks-qwen2",
    "torchtitan": "trainers/torchtitan-llama",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (corpus.ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """Holds what the examples speak of."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(corpus.ROOT / "examples", "examples")
    for name, case in RUNS.items():
        shutil.copytree(corpus.CORPUS / case / "ckpt", f"runs/{name}")
    for name, run in (("qwen2-config", "megatron"), ("llama-config", "torchtitan")):
        shutil.copytree(corpus.CORPUS / RUNS[run] / "base", name)
    os.truncate(corpus.only(tmp_path / "runs/crashed/global_step10", "*rank_1*"), 999)
    shutil.copytree(corpus.source("hf-llama-z2"), "base-model", ignore=shutil.ignore_patterns("global_step*", "latest"))
    base = load_file("base-model/model.safetensors")
    torch.save({f"module.{name}": each for name, each in base.items()}, "wrapped.pt")
    save_file({name: torch.empty(0) for name in base}, "runs/trainer/model.safetensors")
    for node in range(2):
        shutil.copytree(
            corpus.source("z2-fp32-w2"), f"node{node}/run", ignore=shutil.ignore_patterns(f"zero_pp_rank_{1 - node}*")
        )


@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{name}.md" for name in ("recipes", "lora", "scripting", "runs", "prune"))]
)
def test_examples_run(page):
    lines = [line for block in blocks(page, "bash") for line in block.splitlines()]
    assert lines
    for line in lines:
        words = shlex.split(line.replace("$PORT", str(free_port())), comments=True)
        if words[0] == "ckpt":
            ckpt(*words[1:]).expect(1 if line.endswith("# exit 1") else 0)
        else:
            subprocess.run(words, check=True, capture_output=True, timeout=180)


def test_the_workflow_runs_the_tested_commands():
    workflow = (
        blocks("docs/scripting.md", "yaml")[0].replace('"$RUN"', "runs/trainer").replace('"$BASE"', "base-model/")
    )
    assert re.findall(r"run: (ckpt .*)", workflow) == blocks("docs/scripting.md", "bash")[0].splitlines()


@pytest.mark.parametrize(
    "command", ["", "inspect", "convert-zero", "diff-state", "load-mismatch", "restore", "average", "prune"]
)
def test_help_has_an_example_and_the_manual_has_every_flag(command):
    shown = ckpt(*command.split(), "--help").expect(0).out
    assert f"ckpt {command}" in shown.partition("Examples:")[2]
    manual = "".join(page.read_text() for page in PAGES)
    flags = set(re.findall(r"--[a-z][\w-]+", shown)) - {"--show-completion"}
    assert {flag for flag in flags if flag not in manual} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
    assert page.name == "README.md" or f"({page.relative_to(corpus.ROOT)})" in PAGES[0].read_text()


def test_every_kind_of_problem_is_explained_once():
    rows = re.findall(r"^\| (`.*?) \| \S", (corpus.ROOT / "docs/problems.md").read_text(), re.MULTILINE)
    assert sorted(kind for row in rows for kind in re.findall(r"`(.*?)`", row)) == sorted(get_args(ProblemKind))


@pytest.mark.parametrize(("title", "kinds"), [("Refusals", REFUSALS), ("Warnings", WARNINGS), ("Notes", NOTES)])
def test_each_kind_is_listed_under_its_class(title, kinds):
    section = (corpus.ROOT / "docs/problems.md").read_text().partition(f"\n## {title}\n")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `(.*?)`", section, re.MULTILINE)) == kinds
