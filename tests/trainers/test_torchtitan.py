"""What torchtitan's own model and CheckpointManager saved, against the live model."""

import os
import shutil

import pytest
import torch

from support import corpus
from support.cli import ckpt
from support.trainers import EITHER_MAY_BE_MIXED, assert_exact, copy_of, refusal, run_of, swap, truncate, truth

CASE = "torchtitan-llama"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("ckpt_cli.core.runs.in_progress.LOOKS_APART_S", 0)
    return copy_of(CASE, tmp_path)


@pytest.mark.parametrize("case", [CASE, "torchtitan-qwen3", "torchtitan0.4-llama", "torchtitan0.4-qwen3"])
def test_gives_the_weights_and_nothing_else(case, tmp_path):
    ckpt("convert-zero", run_of(case), tmp_path / "out.pt", "--strict").expect(0)
    corpus.assert_same_bits(torch.load(tmp_path / "out.pt"), truth(case))


@pytest.mark.parametrize(
    ("case", "ranks", "mesh", "level"), [(CASE, 2, {"dp": 2}, "full"), ("torchtitan-qwen3", 3, {}, "weights")]
)
def test_the_step_the_mesh_and_the_level(case, ranks, mesh, level):
    report = ckpt("inspect", run_of(case), "--verify", "--json").expect(0).json
    assert (report["framework"], report["global_steps"]) == ("torchtitan", 2)
    assert (report["world_size"], report["mesh"]) == (ranks, mesh)
    assert ckpt("restore", run_of(case), "--json").json["level"] == level


@pytest.mark.parametrize(
    ("damage", "kind"),
    [
        (lambda file: file.unlink(), "missing-shard"),
        (truncate, "truncated"),
        (lambda file: swap(file, file.with_name("__0_0.distcp")), "truncated"),
        (lambda file: shutil.copy(str(file).replace("step-2", "step-1"), file), "mixed-steps"),
        (lambda file: file.with_name(".metadata").unlink(), "missing-metadata"),
    ],
)
def test_a_damaged_rank_is_refused_and_restore_goes_back(damage, kind, run, tmp_path):
    damage(run / "step-2/__1_0.distcp")
    assert refusal(run, tmp_path)["kind"] == kind
    report = ckpt("restore", run, "--apply", "--json", *EITHER_MAY_BE_MIXED).expect(0).json
    assert (report["global_steps"], report["level"]) == (1, "full")
    assert sorted(os.listdir(run)) == [".ckpt-set-aside", "step-1"]
    assert_exact(run, truth(CASE, "-1"), tmp_path)


def test_a_last_save_of_weights_alone_is_set_aside_since_torchtitan_would_take_it(run):
    shutil.copytree(run_of("torchtitan0.4-llama") / "step-2", run / "step-3")
    last = corpus.snapshot(run / "step-3")
    assert ckpt("restore", run, "--apply", "--json").expect(0).json["global_steps"] == 2
    assert corpus.snapshot(run / ".ckpt-set-aside/step-3") == last
