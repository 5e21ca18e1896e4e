"""What megatron-core's own model, optimizer and writer saved, against the live model."""

import os
import shutil

import pytest
import torch

from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.io.location import Location
from support import corpus
from support.cli import ckpt
from support.trainers import (
    CASES,
    EITHER_MAY_BE_MIXED,
    assert_exact,
    assert_same_logits,
    converted,
    copy_of,
    refusal,
    run_of,
    swap,
    truncate,
    truth,
)

TRACKER = "latest_checkpointed_iteration.txt"
NEWEST, OLDER = "iter_0000002", "iter_0000001"
RANK_FILES = {
    "megatron-dist": ("__0_0.distcp", "__1_0.distcp"),
    "megatron-ranks": ("mp_rank_00_001/model_optim_rng.pt", "mp_rank_01_001/model_optim_rng.pt"),
}
MASTERS, UNNAMED, NO_OPTIMIZER = "optimizer's fp32 masters", "without names", "no optimizer was saved"
both_formats = pytest.mark.parametrize("case", RANK_FILES)


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr("ckpt_cli.core.runs.in_progress.LOOKS_APART_S", 0)


@pytest.mark.parametrize(
    ("case", "which"),
    [
        ("megatron-dist", MASTERS),
        ("megatron-dist-reshardable", MASTERS),
        ("mcore0.12-dist", MASTERS),
        ("mcore0.19-dist", MASTERS),
        ("mcore0.19-dist-experts", NO_OPTIMIZER),
        ("mcore0.19-ranks", MASTERS),
        ("megatron-dist-buckets", UNNAMED),
        ("megatron-dist-experts", NO_OPTIMIZER),
        ("megatron-dist-singleton", NO_OPTIMIZER),
        ("megatron-ranks", MASTERS),
        ("megatron-ranks-experts", MASTERS),
        ("megatron-ranks-buckets", UNNAMED),
        ("megatron-ranks-virtual", NO_OPTIMIZER),
        ("megatron-ranks-uneven", NO_OPTIMIZER),
        ("megatron-ranks-folded", NO_OPTIMIZER),
    ],
)
def test_converts_bit_for_bit_and_says_which_weights_those_are(case, which, tmp_path):
    assert which in " ".join(assert_exact(run_of(case), truth(case), tmp_path)["notes"])
    assert ckpt("inspect", run_of(case), "--verify", "--json").expect(0).json["framework"] == "megatron"


@both_formats
def test_without_masters_gives_the_models_own_weights(case, tmp_path):
    rounded = {name: each.bfloat16().float() for name, each in truth(case).items()}
    assert any(not torch.equal(each, truth(case)[name]) for name, each in rounded.items())
    assert_exact(run_of(case), rounded, tmp_path, "--without-masters")


@both_formats
def test_one_ranks_file_means_its_whole_iteration(case, tmp_path):
    assert_exact(run_of(case) / OLDER / RANK_FILES[case][1], truth(case, "-1"), tmp_path)


@both_formats
@pytest.mark.parametrize("text", ["1", "release"])
def test_the_tracker_is_followed(case, text, tmp_path):
    run = copy_of(case, tmp_path)
    (run / TRACKER).write_text(text)
    (run / OLDER).rename(run / (OLDER if text == "1" else text))
    assert_exact(run, truth(case, "-1"), tmp_path)


def lost(one, _):
    shutil.rmtree(one.parent) if one.parent.name.startswith("mp_rank") else one.unlink()


def truncated(one, _):
    truncate(one)


def of_another_step(one, _):
    shutil.copy(str(one).replace(NEWEST, OLDER), one)


@pytest.mark.parametrize(
    ("case", "damage", "kind"),
    [
        ("megatron-dist", lost, "missing-shard"),
        ("megatron-dist", truncated, "truncated"),
        ("megatron-dist", swap, "truncated"),
        ("megatron-dist", of_another_step, "mixed-steps"),
        ("megatron-ranks", lost, "missing-mp-rank"),
        ("megatron-ranks", truncated, "truncated"),
        ("megatron-ranks", swap, "wrong-rank"),
        ("megatron-ranks", of_another_step, "mixed-steps"),
    ],
)
def test_a_damaged_rank_is_named_and_restore_goes_back(case, damage, kind, tmp_path):
    run = copy_of(case, tmp_path)
    damage(*(run / NEWEST / name for name in RANK_FILES[case]))
    problem = refusal(run, tmp_path)
    assert problem["kind"] == kind
    assert any(name.partition("/")[0] in problem["path"] + problem["message"] for name in RANK_FILES[case])
    assert f"--tag {OLDER}" in problem["hint"]
    assert kind in ckpt("inspect", run, "--json").expect(1).kinds("problems")
    report = ckpt("restore", run, "--apply", "--json", *EITHER_MAY_BE_MIXED).expect(0).json
    assert (report["global_steps"], report["level"], (run / TRACKER).read_text()) == (1, "full", "1")
    corpus.assert_same_bits(converted(run, tmp_path)[0], truth(case, "-1"))


@pytest.mark.parametrize("damage", [os.remove, truncate])
def test_the_distributed_optimizers_file_is_needed_only_to_resume(damage, tmp_path):
    case = "megatron-ranks-buckets"
    run = copy_of(case, tmp_path)
    assert ckpt("restore", run, "--json").json["level"] == "full"
    damage(run / OLDER / "mp_rank_01/distrib_optim.pt")
    assert_exact(run, truth(case), tmp_path)
    assert ckpt("restore", run, "--json").json["level"] == "no-optimizer"


def test_an_unknown_layer_needs_a_rule(tmp_path):
    case, rules = "megatron-ranks-qwen2", tmp_path / "rules.yaml"
    run = copy_of(case, tmp_path)
    for rank, file in enumerate(sorted(run.glob("*/mp_rank_*/*.pt"))):
        saved = torch.load(file, weights_only=False)
        saved["model"]["probe.weight"] = torch.full((2, 3), float(rank))
        torch.save(saved, file)
    assert refusal(run, tmp_path)["kind"] == "tp-rules-needed"
    rules.write_text('"probe.weight": {concat: 1}')
    probe = torch.tensor([[0.0, 0, 0, 1, 1, 1]] * 2)
    assert_exact(run, truth(case) | {"probe.weight": probe}, tmp_path, "--tp-rules", rules)


def test_swapped_pipeline_stages_are_refused(tmp_path):
    run = copy_of("megatron-ranks-uneven", tmp_path)
    swap(*run.glob("*/mp_rank_*/*.pt"))
    assert refusal(run, tmp_path)["kind"] == "wrong-rank"


@pytest.mark.parametrize("name", ["metadata.json", "common.pt"])
def test_the_weights_outlive_a_small_file_but_the_run_does_not(name, tmp_path):
    run = copy_of("megatron-dist", tmp_path)
    os.remove(run / NEWEST / name)
    found, result = converted(run, tmp_path)
    corpus.assert_same_bits(found, truth("megatron-dist"))
    assert result.kinds("warnings") == ["missing-file"]
    assert ckpt("restore", run, "--json").json["global_steps"] == 1


@pytest.mark.parametrize(
    ("case", "step", "mesh", "level"),
    [
        ("megatron-dist", 2, {"tensor": 2}, "full"),
        ("mcore0.19-dist", 1, {"tensor": 2}, "full"),
        ("megatron-dist-buckets", 1, {}, "full"),
        ("megatron-dist-experts", 1, {"expert": 2}, "weights"),
        ("megatron-ranks", 2, {"tensor": 2, "pipeline": 2}, "full"),
        ("megatron-ranks-folded", 1, {"tensor": 2, "pipeline": 2, "expert": 2}, "weights"),
    ],
)
def test_the_step_the_mesh_and_the_level(case, step, mesh, level):
    report = ckpt("inspect", run_of(case), "--json").expect(0).json
    assert (report["global_steps"], report["mesh"]) == (step, mesh)
    assert ckpt("restore", run_of(case), "--json").json["level"] == level


@both_formats
def test_a_copy_is_whole_and_resizing_is_refused(case, tmp_path):
    ckpt("restore", run_of(case), "--to", tmp_path / "copy").expect(0)
    assert corpus.snapshot(tmp_path / "copy") == corpus.snapshot(run_of(case) / NEWEST)
    error = ckpt("restore", run_of(case), "--to", tmp_path / "other", "--world-size", "3", "--json").expect(2).json
    assert error["error"]["kind"] == "not-deepspeed"
    assert "Megatron" in error["error"]["problems"][0]["hint"]


def test_diff_state_compares_the_two_formats():
    """They were trained alike, up to the last bit, and torch_dist gives the norms other names."""
    ckpt("diff-state", run_of("megatron-dist"), run_of("megatron-ranks"), "--atol", "1e-7").expect(0)
    ckpt("diff-state", run_of("megatron-ranks"), run_of("megatron-dist") / OLDER, "--atol", "1e-7").expect(1)


def test_verls_megatron_runs_bring_their_own_config(tmp_path):
    case, actor = "megatron-dist-llama", tmp_path / "run/global_step_1/actor"
    shutil.copytree(run_of(case) / OLDER, actor / "dist_ckpt")
    shutil.copytree(CASES / case / "base", actor / "huggingface")
    ckpt("convert-zero", tmp_path / "run", tmp_path / "out", "--strict").expect(0)
    assert_same_logits(case, tmp_path / "out")


def test_a_damaged_master_is_not_taken_for_one_without_a_name(tmp_path):
    file = copy_of("megatron-ranks", tmp_path) / NEWEST / RANK_FILES["megatron-ranks"][0]
    master = read_torch(Location(str(file)).open())["optimizer"]["fp32_from_fp16_params"][0][0]
    content = bytearray(file.read_bytes())
    content[master.data.blob.start() + 3] ^= 0x10
    file.write_bytes(content)
    assert refusal(tmp_path / "run", tmp_path)["kind"] == "crc-mismatch"
