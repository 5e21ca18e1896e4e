"""A newest save that is visibly broken is not trusted, and what only looks like one passes."""

import math
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from support import corpus, trainers, whole_runs
from support.cli import ckpt
from support.pruning import ONE, actions, prune
from support.whole_runs import trained


def aged(run):
    """All of one age, so that no step seems to have been written after a later one."""
    for path in (run, *run.rglob("*")):
        os.utime(path, (1_700_000_000,) * 2)
    return run


def poison(node):
    """Puts NaN into the first of Adam's moments that it finds, and says whether there was one."""
    members = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for key, value in members:
        if key == "exp_avg" and value.numel():
            (value.to_local() if hasattr(value, "to_local") else value).view(-1)[0] = math.nan
            return True
        if poison(value):
            return True
    return False


def trainer(folder):
    run = whole_runs.trainer(folder, (10, 20, 30))
    corpus.edit(run / "checkpoint-30" / "optimizer.pt", poison)
    return run


def lightning(folder):
    run = whole_runs.lightning(folder, best=20)
    corpus.edit(run / "step=30.ckpt", poison)
    return run


def tags(folder):
    run = whole_runs.tags(folder, (10, 20, 30))
    corpus.edit(max(run.glob("global_step30/*optim_states.pt")), poison)
    return run


def steps(folder, save):
    for step in (10, 20, 30):
        content = trained(step) | {"step": step}
        assert step < 30 or poison(content)
        save(content, folder / "run" / f"checkpoint-{step}")
    return folder / "run"


def distributed(folder):
    return steps(folder, whole_runs.save_dcp)


def legacy(folder):
    (folder / "run").mkdir()
    return steps(folder, lambda content, path: torch.save(content, f"{path}.pt", _use_new_zipfile_serialization=False))


def optimizer_folder(folder):
    def save(content, path):
        whole_runs.save_dcp({"optimizer": content["optimizer"]}, path / "optimizer_0")
        save_file(content["model"], path / "model.safetensors")

    return steps(folder, save)


@pytest.mark.parametrize("make", [trainer, lightning, tags, distributed, legacy, optimizer_folder])
def test_nan_in_the_optimizer_is_seen_by_all_that_read_the_data(make, tmp_path):
    run = aged(make(tmp_path))
    (newest,) = run.glob("*30*")
    assert ckpt("inspect", newest, "--verify", "--json").expect(1).kinds("problems") == ["optimizer-nan"]
    assert "20" in Path(ckpt("restore", run, "--json").json["path"]).name
    assert "20" in Path(ckpt("restore", run, "--to", tmp_path / "copy", "--json").json["source"]).name
    ckpt("convert-zero", newest, tmp_path / "weights.safetensors").expect(0)
    report = prune(run, *ONE)
    assert actions(report) == ["slim", "keep", "keep"]
    assert [each["kind"] for each in report["warnings"]] == ["optimizer-nan"]


@pytest.mark.parametrize(
    ("case", "files"),
    [
        ("z2-bf16-w3", "*optim_states.pt"),
        ("z2-bf16-w3-elastic", "*optim_states.pt"),
        ("z0-fp32-w2", "*model_states.pt"),
        ("trainers/megatron-ranks", "model_optim_rng.pt"),
        ("trainers/megatron-ranks-buckets", "distrib_optim.pt"),
        ("trainers/verl-fsdp1", "optim_world_size*.pt"),
    ],
)
def test_nan_in_one_ranks_optimizer(case, files, tmp_path):
    is_trainers = case.startswith("trainers/")
    run = trainers.copy_of(Path(case).name, tmp_path) if is_trainers else corpus.copy_of(case, tmp_path)
    ckpt("inspect", run, "--verify").expect(0)
    corpus.edit(max(run.rglob(files)), poison)
    assert ckpt("inspect", run, "--verify", "--json").expect(1).kinds("problems") == ["optimizer-nan"]


def test_nan_in_a_universal_checkpoints_moments(tmp_path):
    run = corpus.copy_of("universal-z2-bf16-w3", tmp_path)
    path = max(run.rglob("exp_avg.pt"))
    corpus.edit(path, lambda saved: saved["param"].fill_(math.nan))
    assert ckpt("inspect", path.parents[2], "--verify", "--json").expect(1).kinds("problems") == ["optimizer-nan"]


@pytest.mark.parametrize("case", ["z2-bf16-w3", "z0-fp32-w2"])
def test_nan_in_the_optimizer_is_not_resized(case, tmp_path):
    run = corpus.copy_of(case, tmp_path)
    corpus.edit(max(run.rglob("*_states.pt" if "z0" in case else "*optim_states.pt")), poison)
    result = ckpt("restore", run, "--to", tmp_path / "wide", "--world-size", 4, "--json").expect(2)
    assert "optimizer-nan" in result.kinds("error")
    assert not (tmp_path / "wide").exists()


def test_an_old_step_with_nan_in_its_optimizer_is_slimmed(tmp_path):
    run = whole_runs.trainer(tmp_path, (10, 20))
    corpus.edit(run / "checkpoint-10" / "optimizer.pt", poison)
    assert actions(prune(aged(run), *ONE)) == ["slim", "keep"]


def layers(count=6):
    torch.manual_seed(0)
    return {f"layers.{index}.weight": torch.randn(32, 32) for index in range(count)}


def blank_tail(path, nbytes):
    size = path.stat().st_size
    os.truncate(path, size - nbytes)
    os.truncate(path, size)


@pytest.mark.parametrize("nbytes", [6 * 4096, 4 * 4096 + 128, 5001, 1000])
def test_a_copy_that_ends_in_zeros_is_damage(nbytes, tmp_path):
    run = whole_runs.trainer(tmp_path, (10, 20, 30))
    for step in run.iterdir():
        save_file(layers(), step / "model.safetensors")
    blank_tail(run / "checkpoint-30" / "model.safetensors", nbytes)
    assert ckpt("convert-zero", aged(run), tmp_path / "out.pt", "--json").expect(2).kinds("error") == ["zeroed"]
    assert ckpt("inspect", run, "--verify", "--json").expect(1).kinds("problems") == ["zeroed"]
    assert ckpt("restore", run, "--json").json["path"] == str(run / "checkpoint-20")
    assert actions(prune(run, *ONE, "--delete")) == ["delete", "keep", "keep"]


def test_a_long_run_of_zeros_is_not_read_to_its_start(tmp_path):
    save_file({"head.weight": torch.ones(1 << 15, 1 << 10)}, path := tmp_path / "model.safetensors")
    blank_tail(path, (100 << 20) + 100)
    assert f"{(100 << 20) + 100:,} zero bytes" in ckpt("convert-zero", path, tmp_path / "out.pt").expect(2).err


@pytest.mark.parametrize(
    ("name", "tensors"),
    [
        ("model", layers() | {f"out.{index}.weight": torch.zeros(32, 32) for index in range(8)}),
        ("model", {"wte.weight": torch.nn.functional.pad(torch.ones(20, 32), (0, 0, 0, 12))}),
        ("model", {"wte.weight": torch.nn.functional.pad(torch.ones(20, 20), (0, 12, 0, 12))}),
        ("model", {"mask": torch.ones(64, 64).triu(8), "norm.weight": torch.zeros(512)}),
        ("model", {"norm.bias": torch.zeros(512)}),
        ("adapter_model", {"q.oft_R.weight": torch.zeros(32, 32)}),
        ("adapter_model", {"q.lora_A.weight": torch.ones(8, 32), "q.lora_B.weight": torch.zeros(32, 8)}),
    ],
)
def test_zeros_of_initialisation_and_padding_are_no_damage(name, tensors, tmp_path):
    save_file(tensors, path := tmp_path / f"{name}.safetensors")
    assert ckpt("inspect", path, "--verify", "--json").expect(0).json["problems"] == []


def scheduled(folder, decay, skipped=(), reset_at=None):
    """Trainer's files from a real optimizer and scheduler, at the steps 10 to 40."""
    run, weight = whole_runs.trainer(folder), torch.nn.Parameter(torch.ones(4, 4))
    optimizer = torch.optim.Adam([weight])
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, decay)
    for step in range(1, 41):
        weight.grad = None if step in skipped else torch.ones(4, 4)
        if step == reset_at:
            optimizer.state.clear()
        optimizer.step()
        scheduler.step()
        if step % 10 == 0:
            torch.save(optimizer.state_dict(), run / f"checkpoint-{step}" / "optimizer.pt")
            torch.save(scheduler.state_dict(), run / f"checkpoint-{step}" / "scheduler.pt")
    return aged(run)


@pytest.mark.parametrize("decay", [0.9, 1.0])
@pytest.mark.parametrize("old", [10, 30])
def test_another_steps_optimizer_is_not_relied_on(old, decay, tmp_path):
    run = scheduled(tmp_path, decay)
    shutil.copy2(run / f"checkpoint-{old}" / "optimizer.pt", run / "checkpoint-40")
    if decay < 1:  # the learning rates prove it
        assert ckpt("inspect", run, "--json").expect(1).kinds("problems") == ["mixed-steps"]
        assert ckpt("restore", run, "--json").json["path"] == str(run / "checkpoint-30")
    assert actions(prune(run, *ONE)) == ["slim", "slim", "keep", "keep"]


@pytest.mark.parametrize(
    ("how", "whole"), [({"skipped": (1, 2, 3, 35)}, 1), ({"reset_at": 15}, 1), ({"reset_at": 35}, 2)], ids=str
)
def test_skipped_steps_and_a_new_optimizer_are_no_damage(how, whole, tmp_path):
    run = scheduled(tmp_path, 0.9, **how)
    assert ckpt("restore", run, "--json").expect(0).json["path"] == str(run / "checkpoint-40")
    report = prune(run, *ONE)
    assert (actions(report), report["warnings"]) == (["slim"] * (4 - whole) + ["keep"] * whole, [])


@pytest.mark.parametrize("name", ["config.json", "adapter_config.json", "tokenizer.json", "vocab.txt", "scaler.pt"])
def test_the_last_copy_of_a_file_that_the_newest_lacks_stays(name, tmp_path):
    run = whole_runs.trainer(tmp_path, (10, 20, 30))
    (run / "checkpoint-30" / name).unlink(missing_ok=True)
    for path in (run / f"checkpoint-{step}" / name for step in (10, 20)):
        torch.save({}, path) if name.endswith(".pt") else path.write_text("{}")
    assert actions(prune(aged(run), *ONE, "--delete")) == ["delete", "keep", "keep"]
    assert (run / "checkpoint-20" / name).exists()


@pytest.mark.parametrize(
    ("name", "content", "kind"), [("trainer_state.json", '{"log', "corrupt"), ("config.json", "", "empty")]
)
def test_a_broken_file_beside_the_weights_fails_verification(name, content, kind, tmp_path):
    run = whole_runs.trainer(tmp_path, (10, 20))
    (run / "checkpoint-20" / name).write_text(content)
    assert ckpt("inspect", aged(run), "--verify", "--json").expect(1).kinds("problems") == [kind]
