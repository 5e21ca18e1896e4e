"""A save that has lost a part never stands in for a whole one, and an older save never stands in for it unasked."""

import json
import shutil

import pytest

from support import corpus
from support.cli import ckpt
from support.hints import follows, words
from support.whole_runs import aged

pytestmark = pytest.mark.usefixtures("no_wait_between_looks")


@pytest.fixture
def no_wait_between_looks(monkeypatch):
    monkeypatch.setattr("ckpt_cli.core.runs.in_progress.LOOKS_APART_S", 0)


def stored(case, folder):
    source = "trainers/verl-fsdp2/ckpt" if case == "ppo" else f"managers/{case}/run"
    return aged(shutil.copytree(corpus.CORPUS / source, folder / "run", symlinks=True))


def answer(*arguments):
    return ckpt(*arguments, "--json").expect(0).json


def refused(*arguments):
    return ckpt(*arguments, "--json").expect(2).json["error"]["problems"][0]


def deleted(run):
    plan = answer("prune", aged(run), "--keep-last", 1, "--delete")["checkpoints"]
    return [each["step"] for each in plan if each["action"] == "delete"]


@pytest.mark.parametrize(
    ("case", "lost", "whole"),
    [
        ("verl_fsdp", "global_step_3/data_1.pt", 2),
        ("verl_megatron", "global_step_3/data_1.pt", 2),
        ("ppo", "global_step_4/critic/optim_*", 2),
    ],
)
def test_the_last_whole_step_is_resumed_and_kept(case, lost, whole, tmp_path):
    run = stored(case, tmp_path)
    for path in list(run.glob(lost)):
        path.unlink()
    assert whole not in deleted(run)
    assert answer("restore", run)["global_steps"] == whole


def test_fewer_ranks_need_fewer_data_files(tmp_path):
    run = stored("verl_fsdp", tmp_path)
    answer("restore", run, "--to", tmp_path / "global_step_3", "--world-size", 1)
    shutil.rmtree(run / "global_step_3")
    (tmp_path / "global_step_3").rename(run / "global_step_3")
    restored = answer("restore", aged(run))
    assert (restored["global_steps"], restored["level"]) == (3, "full")


def test_more_tensor_parallelism_needs_fewer_data_files(tmp_path):
    run = stored("verl_megatron", tmp_path)
    (run / "global_step_3/data_1.pt").unlink()
    config = run / "global_step_3/transformer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tensor_model_parallel_size": 2}))
    assert answer("restore", aged(run))["global_steps"] == 3


def test_random_state_in_verl_0_8s_folder_is_no_optimizer(tmp_path):
    run = stored("verl_megatron_defaults", tmp_path)
    shutil.rmtree(run / "global_step_4")
    for step, part in ((1, "optimizer"), (2, "optimizer"), (3, "extra")):
        actor = run / f"global_step_{step}/actor"
        (actor / "model/huggingface").rename(actor / "huggingface")
        (actor / part / "dist_ckpt").rename(actor / "dist_ckpt")
        (actor / "ckpt_contents.json").unlink()
        for name in ("model", "optimizer", "extra"):
            shutil.rmtree(actor / name)
    assert deleted(run) == [1]
    assert answer("restore", run, "--tag", "global_step_3")["level"] == "weights"
    assert not ckpt("convert-zero", run, tmp_path / "out.pt", "--json").expect(0).says("in the optimizer's folder")


@follows
@pytest.mark.parametrize(
    ("case", "lost", "older"),
    [("ppo", "global_step_4/critic", "global_step_2"), ("diffusers", "checkpoint-3/unet_ema", "checkpoint-2")],
)
def test_an_older_steps_model_is_taken_only_by_name(case, lost, older, tmp_path):
    run, out, model = stored(case, tmp_path), tmp_path / "out.safetensors", lost.partition("/")[2]
    shutil.rmtree(run / lost)
    problem = refused("convert-zero", aged(run), out, "--tag", model)
    assert problem["kind"] == "newer-checkpoint"
    (path,) = words(problem["hint"].splitlines()[0].partition(": ")[2])
    assert answer("convert-zero", path, out)["source"].startswith(str(run / older / model))


def test_a_lost_ema_does_not_make_the_other_model_the_default(tmp_path):
    run = stored("diffusers", tmp_path)
    (run / "checkpoint-3/unet_ema/diffusion_pytorch_model.safetensors").unlink()
    assert refused("export", aged(run), tmp_path / "out")["kind"] == "several-models"


@pytest.mark.parametrize(("case", "model"), [("diffusers", "unet"), ("diffusers", "unet_ema"), ("ppo", "critic")])
def test_the_last_saves_of_one_model_are_averaged(case, model, tmp_path):
    inputs = answer("average", stored(case, tmp_path), "--last", 2, "--tag", model, "-o", tmp_path / "m.pt")["inputs"]
    assert [f"/{model}/" in f"{each['path']}/" for each in inputs] == [True, True]


def test_an_average_ends_where_the_export_does_after_a_kill(tmp_path):
    inputs = answer("average", stored("verl_fsdp", tmp_path), "--last", 2, "-o", tmp_path / "m.pt")["inputs"]
    assert [each["step"] for each in inputs] == [2, 3]


def test_timms_recovery_files_are_no_second_series(tmp_path):
    run = stored("timm", tmp_path)
    shutil.copy(run / "checkpoint-2.pth.tar", run / "recovery-2-50.pth.tar")
    answer("prune", aged(run), "--keep-last", 1, "--delete", "--apply")
    assert (run / "recovery-2-50.pth.tar").exists()
    assert not (run / "checkpoint-0.pth.tar").exists()


def test_a_backup_without_a_step_is_not_replaced_by_an_earlier_save(tmp_path):
    run, backup = stored("verl_fsdp", tmp_path), tmp_path / "backup"
    answer("restore", run, "--to", backup)
    assert refused("restore", run / "global_step_1", "--to", backup, "--force")["kind"] == "would-lose"


@pytest.mark.parametrize(("first", "second"), [((), ("--world-size", 3)), (("--world-size", 3), ())])
def test_a_step_and_a_resized_run_never_share_a_folder(first, second, tmp_path):
    run, backup = stored("verl_fsdp", tmp_path), tmp_path / "backup"
    answer("restore", run, "--tag", "global_step_2", "--to", backup, *first)
    assert refused("restore", run, "--to", backup, "--force", *second)["kind"] == "would-lose"
    answer("restore", run, "--to", backup, "--force", *first)
