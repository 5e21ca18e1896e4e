"""Each guard of `restore` that ordinary use seldom meets. `scripts/check-guards` shows that none is missed."""

import errno
import os
import shutil
import types
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import ckpt_cli
from ckpt_cli.core.io.location import File
from ckpt_cli.core.runs import in_progress
from support import corpus
from support.cli import ckpt
from support.crashed_runs import SHARD, files, state, tags, torn_last, torn_trainer, trainer_checkpoint
from support.faults import at_operation


@pytest.fixture(autouse=True)
def no_wait_between_looks(monkeypatch):
    monkeypatch.setattr(in_progress, "LOOKS_APART_S", 0)


def refusal(run, *flags):
    """The error, once it is shown that nothing beside or in the run has changed."""
    before = corpus.snapshot(run.parent)
    error = ckpt("restore", run, *flags, "--json").expect(2).json["error"]
    assert corpus.snapshot(run.parent) == before
    return error


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--apply", "--to", "out"], "--apply changes the run"),
        (["--apply", "--also", "run"], "several nodes"),
        (["--world-size", "3"], "write a copy"),
        (["--to", "out", "--fix-progress", "--stage", "3"], "cannot go with"),
        (["--to", "out", "--accumulate-grad-batches", "2"], "is for --fix-progress"),
        (["--to", "out", "--fix-progress"], "no batch progress"),
    ],
)
def test_a_flag_that_could_take_no_effect(flags, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    error = refusal(tags(tmp_path), *flags)
    assert (error["kind"], words in error["message"]) == ("usage", True)


def test_a_run_that_is_absent_is_not_called_damaged(tmp_path):
    assert refusal(tmp_path / "run")["kind"] == "not-found"


def test_a_folder_that_cannot_be_renamed_is_named(tmp_path, monkeypatch):
    def fail():
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    run = torn_trainer(tmp_path)
    at_operation(monkeypatch, 0, fail, ["replace"])
    error = ckpt("restore", run, "--apply", "--json").expect(2).json["error"]
    assert (error["kind"], error["path"]) == ("io", str(run / "checkpoint-4"))


def test_a_new_last_ckpt_is_not_begun_on_a_disk_too_small_for_it(tmp_path, monkeypatch):
    run = torn_last(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(total=10**6, free=1000))
    assert refusal(run, "--apply")["kind"] == "disk-full"


def test_nan_that_shows_only_during_the_copy_is_not_published(tmp_path):
    run = files(tmp_path, **{"restore_backup.pt": 10})
    diverged = state(20)
    diverged["model"]["bias"][1] = torch.nan
    torch.save(diverged, run / "restore.pt")
    ckpt("restore", run, "--to", tmp_path / "out").expect(0)
    assert (tmp_path / "out" / "restore.pt").read_bytes() == (run / "restore_backup.pt").read_bytes()


def test_damage_in_a_file_that_no_resume_reads_ends_the_copy(tmp_path):
    """Verifying the checkpoint again would not find it, so there would be no end."""
    saved = trainer_checkpoint(tmp_path / "run" / "checkpoint-10", 10)
    (saved / "samples").mkdir()
    torch.save(torch.ones(9), sample := saved / "samples" / "batch.pt")
    corpus.flip_bit(sample, corpus.entry_offset(sample, "data/0"))
    error = refusal(saved.parent, "--to", tmp_path / "out")
    assert (error["kind"], error["path"]) == ("crc-mismatch", str(sample))


def slimmed_run(folder):
    run = tags(folder)
    ckpt("prune", run, "--keep-last", "1", "--apply").expect(0)
    shutil.rmtree(run / "global_step10")
    return run


def test_latest_is_not_pointed_at_a_slimmed_tag(tmp_path):
    assert refusal(slimmed_run(tmp_path), "--apply")["kind"] == "slimmed"


def test_a_slimmed_tag_is_not_partitioned_again(tmp_path):
    assert refusal(slimmed_run(tmp_path), "--to", tmp_path / "out", "--world-size", "3")["kind"] == "slimmed"


def test_a_shard_that_holds_weights_is_not_left_out_of_a_copy(tmp_path):
    run = corpus.copy_of("z3-bf16-w2-resume", tmp_path)
    shard = corpus.only(run, SHARD)
    corpus.flip_bit(shard, corpus.entry_offset(shard, "data/1"))
    assert refusal(run, "--to", tmp_path / "out")["kind"] == "damaged-copy"


def test_force_in_python_needs_a_copy_to_replace(tmp_path):
    with pytest.raises(ckpt_cli.CkptError, match="are for --to"):
        ckpt_cli.restore(tags(tmp_path), force=True)


def test_a_save_that_changes_while_it_is_read_is_said_to_be_growing(tmp_path, monkeypatch):
    run, real = files(tmp_path, **{"step=10.ckpt": 10, "step=20.ckpt": 20}), File.ensure_unchanged

    def grown(file):
        if file.location.name == "step=20.ckpt":
            with open(file.location.path, "ab") as growing:
                growing.write(b"more")
        real(file)

    monkeypatch.setattr(File, "ensure_unchanged", grown)
    assert ckpt("restore", run, "--apply", "--json").expect(2).kinds("error") == ["still-growing"]


def test_a_tag_that_fits_a_model_in_part_is_copied_only_if_deepspeed_can_read_it(tmp_path):
    run, model = corpus.copy_of("z3-bf16-w2-resume", tmp_path), tmp_path / "model.safetensors"
    save_file({**corpus.expected("z3-bf16-w2-resume"), "new_head.weight": torch.ones(2, 3)}, model)
    copied = ckpt("restore", run, "--model", model, "--to", tmp_path / "whole", "--json").expect(0).json
    assert corpus.snapshot(Path(copied["path"])) == corpus.snapshot(Path(copied["source"]))
    corpus.only(run, "zero_pp_rank_1_mp_rank_00_model_states.pt").unlink()
    assert refusal(run, "--model", model, "--to", tmp_path / "out")["kind"] == "damaged-copy"
