"""What any command can see of a torn or diverged save, all see."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpt_cli
from support import corpus
from support.cli import ckpt
from support.refusals import SITUATIONS, Job

TAGS = "z2-bf16-w2-three-tags"


def old_shards():
    """The save died after the model file."""
    run = corpus.copy_of(TAGS, Path())
    for shard in run.glob("global_step9/*optim_states.pt"):
        shutil.copy(shard, run / "global_step10")
    return run / "global_step10", "mixed-steps"


def old_stage_3_shards():
    run = corpus.copy_of("z3-bf16-w2-resume", Path())

    def later(saved):
        saved["global_steps"] += 5
        saved["lr_scheduler"] = {"last_epoch": saved["global_steps"], "_last_lr": [1.25e-7]}

    for path in run.rglob("*model_states.pt"):
        corpus.edit(path, later)
    return run, "mixed-steps"


def another_runs_shards():
    run = corpus.copy_of("z2-bf16-w3", Path())

    def scramble(saved):
        for flat in saved["optimizer_state_dict"]["single_partition_of_fp32_groups"]:
            flat.data.normal_()

    for shard in run.rglob("*optim_states.pt"):
        corpus.edit(shard, scramble)
    return run, "masters-differ-from-copy"


@pytest.mark.parametrize("tear", [old_shards, old_stage_3_shards, another_runs_shards])
def test_a_torn_tag_is_not_converted_averaged_verified_or_resumed(tear):
    source, kind = tear()
    before = corpus.snapshot(Path())
    assert kind in Job(source).run().expect(2).kinds("error")
    assert kind in ckpt("average", source, source, "--output", "mean.pt", "--json").expect(2).kinds("error")
    if kind == "mixed-steps":  # the headers show it
        assert kind in ckpt("inspect", source, "--json").expect(1).kinds("problems")
    assert "Verified" not in ckpt("inspect", source, "--verify").expect(1).out
    assert ckpt("restore", source, "--print-path").code in (1, 2)
    with pytest.raises(ckpt_cli.CkptError):
        ckpt_cli.load_state_dict(source)
    assert corpus.snapshot(Path()) == before


def test_either_side_of_clamped_weights_can_be_had():
    job = SITUATIONS["masters-differ-from-copy"]()
    job.run("--without-masters", "--strict").expect(0)
    assert load_file(job.out)["head.weight"].abs().max() < 0.0011
    job.run("--accept", "masters-differ-from-copy", "--force").expect(0)
    corpus.assert_same_bits(load_file(job.out), corpus.expected("z2-bf16-w3"))


@pytest.fixture
def diverged():
    for step, value in ((10, 1.0), (20, torch.nan)):
        Path(f"run/checkpoint-{step}").mkdir(parents=True)
        save_file({"fc.weight": torch.full((2, 2), value)}, f"run/checkpoint-{step}/model.safetensors")


@pytest.mark.parametrize("out", ["release", "release.safetensors", "release.pt"])
def test_nan_never_replaces_a_sound_export(out, diverged):
    Job("run/checkpoint-10", out).run().expect(0)
    before = corpus.snapshot(Path())
    assert Job("run", out).run("--force").expect(2).kinds("error") == ["non-finite"]
    assert corpus.snapshot(Path()) == before


@pytest.mark.parametrize("flag", ["--verify", "--stats"])
def test_nan_is_damage_to_whatever_reads_the_values(flag, diverged):
    assert ckpt("inspect", "run", flag, "--json").expect(1).kinds("problems") == ["non-finite"]


def test_an_export_of_nan_is_never_up_to_date(diverged):
    def states(*flags, code):
        return [each["state"] for each in Job("run", "{step}").run("--all-tags", *flags).expect(code).json["outputs"]]

    assert states(code=2) == ["written", "failed"]
    assert states("--accept", "non-finite", code=0) == ["up-to-date", "written"]
    assert states(code=2) == ["up-to-date", "failed"]
