"""`--history`, `--all-tags`, `average` and `prune` on other trainers' runs."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from support import corpus
from support.cli import ckpt
from support.trainers import CASES, assert_exact, assert_same_logits, copy_of, run_of, truth
from support.whole_runs import aged

OLDER = {
    "verl-fsdp2": (2, "global_step_2"),
    "accelerate-ranks": (2, "checkpoint-2"),
    "hub-shards": (2, "step-2"),
    "megatron-dist": (1, "iter_0000001"),
    "megatron-ranks": (1, "iter_0000001"),
    "torchtitan-llama": (1, "step-1"),
}


@pytest.mark.parametrize("case", OLDER)
def test_every_step_their_mean_and_their_history(case, tmp_path):
    run, step = aged(copy_of(case, tmp_path)), OLDER[case][0]
    older, newer = truth(case, f"-{step}"), truth(case)
    ckpt("convert-zero", run, tmp_path / "{step}.safetensors", "--all-tags", "--strict").expect(0)
    corpus.assert_same_bits(load_file(tmp_path / f"{step}.safetensors"), older)
    corpus.assert_same_bits(load_file(tmp_path / f"{2 * step}.safetensors"), newer)
    ckpt("average", run, "--last", "2", "--output", tmp_path / "mean.safetensors").expect(0)
    mean = {name: ((each.double() + newer[name].double()) / 2).float() for name, each in older.items()}
    corpus.assert_same_bits(load_file(tmp_path / "mean.safetensors"), mean)
    history = ckpt("inspect", run, "--history", "--json").expect(0).json["history"]
    assert [each["step"] for each in history["checkpoints"]] == [step, 2 * step]


@pytest.mark.parametrize("case", [case for case in OLDER if case != "hub-shards"])
def test_a_slimmed_step_keeps_its_weights_and_its_trainer(case, tmp_path):
    run, (step, name) = aged(copy_of(case, tmp_path)), OLDER[case]

    def described():
        report = ckpt("inspect", run, "--tag", name, "--verify", "--json").expect(0).json
        return [report[key] for key in ("framework", "global_steps", "world_size", "mesh")]

    before = described()
    ckpt("prune", run, "--keep-last", "1", "--apply").expect(0)
    assert described() == before
    assert_exact(run, truth(case, f"-{step}"), tmp_path, "--tag", name)
    assert ckpt("restore", run, "--tag", name, "--json").json["level"] == "weights"
    for file in (run / name).rglob("slimmed.pt"):
        assert "optimizer" not in torch.load(file, weights_only=False)["client_state"]
    assert len(list((run / name).rglob("slimmed.pt"))) == (2 if case == "verl-fsdp2" else 1)


def test_a_slimmed_step_still_becomes_a_folder_for_transformers(tmp_path):
    case = "torchtitan-llama"
    run = aged(copy_of(case, tmp_path / "titan"))
    ckpt("convert-zero", run / "step-1", tmp_path / "before", "--base", CASES / case / "base").expect(0)
    ckpt("prune", run, "--keep-last", "1", "--apply").expect(0)
    ckpt("convert-zero", run / "step-1", tmp_path / "after", "--base", CASES / case / "base", "--strict").expect(0)
    ckpt("diff-state", tmp_path / "before", tmp_path / "after").expect(0)
    run = aged(copy_of("verl-fsdp2", tmp_path / "verl"))
    ckpt("prune", run, "--keep-last", "1", "--apply").expect(0)
    ckpt("convert-zero", run / "global_step_2", tmp_path / "actor", "--strict").expect(0)
    assert (tmp_path / "actor/config.json").is_file()


@pytest.mark.parametrize("case", ["megatron-ranks-qwen2", "torchtitan-qwen3"])
def test_an_average_becomes_a_folder_for_transformers(case, tmp_path):
    ckpt("average", run_of(case), run_of(case), "--output", tmp_path / "out", "--base", CASES / case / "base").expect(0)
    assert_same_logits(case, tmp_path / "out")


@pytest.mark.parametrize("case", ["megatron-dist", "megatron-ranks"])
def test_a_prune_that_died_among_its_removals_is_finished_by_the_next(case, tmp_path):
    (step, name), original = OLDER[case], aged(copy_of(case, tmp_path))
    pruned = shutil.copytree(original, tmp_path / "pruned")
    ckpt("prune", pruned, "--keep-last", "1", "--apply").expect(0)
    files = sorted(each.relative_to(original) for each in (original / name).rglob("*") if each.is_file())
    for number, gone in enumerate((files[:1], files[1:], files[:-1])):
        run = shutil.copytree(original, tmp_path / str(number))
        shutil.copy2(pruned / name / "slimmed.pt", run / name)
        for file in gone:
            (run / file).unlink()
        assert_exact(run / name, truth(case, f"-{step}"), tmp_path)
        ckpt("prune", run, "--keep-last", "1", "--apply").expect(0)
        assert [each.name for each in (run / name).rglob("*") if each.is_file()] == ["slimmed.pt"]


@pytest.mark.parametrize("case", ["hub-shards", "megatron-dist", "megatron-ranks", "torchtitan-llama", "verl-fsdp2"])
def test_deleting_leaves_nothing_of_a_step(case, tmp_path):
    run = aged(copy_of(case, tmp_path))
    ckpt("prune", run, "--keep-last", "1", "--delete", "--apply").expect(0)
    assert list((run / OLDER[case][1]).rglob("*")) == []
    assert_exact(run, truth(case), tmp_path)
