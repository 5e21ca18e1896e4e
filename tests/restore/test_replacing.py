"""`restore --to --force`, as from cron: the backup may be the only sound copy by the next time."""

import math
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import corpus
from support.cli import ckpt
from support.crashed_runs import SHARD, cut, files, state, tags, trainer_checkpoint
from support.faults import at_operation


def back_up(run, *flags):
    return ckpt("restore", run, "--to", run.parent / "backup", "--force", "--json", *flags)


def assert_refused(run, *flags, saying=""):
    before = corpus.snapshot(run.parent)
    result = back_up(run, *flags).expect(2)
    assert result.kinds("error") == ["would-lose"]
    assert saying in result.json["error"]["message"]
    assert corpus.snapshot(run.parent) == before


@pytest.mark.parametrize("damage", [lambda shard: shard.unlink(), cut, corpus.flip_master_bit])
def test_sound_shards_are_not_replaced_by_a_tag_that_has_lost_one(damage, tmp_path):
    run = corpus.copy_of("z2-bf16-w2-resume", tmp_path)
    back_up(run).expect(0)
    damage(corpus.only(run, SHARD))
    assert_refused(run)


@pytest.mark.parametrize("flags", [(), ("--world-size", 3)])
def test_latest_is_not_moved_back(flags, tmp_path):
    run = tags(tmp_path)
    back_up(run).expect(0)
    cut(run / "global_step10" / SHARD)
    assert_refused(run, *flags)


@pytest.mark.parametrize("lost", ["optimizer.pt", "scheduler.pt"])
def test_a_newer_save_at_a_lower_level_is_not_mixed_in(lost, tmp_path):
    run = trainer_checkpoint(tmp_path / "run" / "checkpoint-10", 10).parent
    back_up(run).expect(0)
    shutil.rmtree(run)
    cut(trainer_checkpoint(run / "checkpoint-20", 20) / lost)
    assert_refused(run)


def test_a_smaller_model_does_not_replace_a_larger(tmp_path):
    run = trainer_checkpoint(tmp_path / "run" / "checkpoint-10", 10, head=torch.ones(9)).parent
    back_up(run).expect(0)
    trainer_checkpoint(run / "checkpoint-20", 20)
    assert_refused(run)


def backed_up_then_trained_on(folder):
    """The backup is of step 10, which is gone from the run. Returns step 20."""
    old = trainer_checkpoint(folder / "run" / "checkpoint-10", 10)
    back_up(old.parent).expect(0)
    shutil.rmtree(old)
    return trainer_checkpoint(old.parent / "checkpoint-20", 20)


def in_backup(folder, name, saved):
    (folder / "backup" / name).parent.mkdir(parents=True, exist_ok=True)
    (save_file if name.endswith(".safetensors") else torch.save)(saved, folder / "backup" / name)


def test_a_larger_model_does_not_replace_another(tmp_path):
    new = backed_up_then_trained_on(tmp_path)
    save_file({"other.weight": torch.ones(99)}, new / "model.safetensors")
    assert_refused(new.parent, saying="w.weight")


def test_a_model_that_has_grown_replaces_its_earlier_step(tmp_path):
    new = backed_up_then_trained_on(tmp_path)
    save_file({"w.weight": torch.ones(5, 4), "head": torch.ones(2)}, new / "model.safetensors")
    back_up(new.parent).expect(0)
    assert corpus.snapshot(tmp_path / "backup") == corpus.snapshot(new)


def test_one_model_does_not_replace_two(tmp_path):
    run = corpus.copy_of("trainers/verl-fsdp2", tmp_path)
    back_up(run).expect(0)
    for critic in list(run.glob("*/critic")):
        shutil.rmtree(critic)
    assert_refused(run, saying="holds 2 models")


@pytest.mark.parametrize("name", ["model_2/model.safetensors", "model_2/notes.pt", "model_1.safetensors"])
@pytest.mark.parametrize("has_backup", [False, True])
def test_a_numbered_model_is_not_cleared_away_as_a_stale_file(name, has_backup, tmp_path):
    new = backed_up_then_trained_on(tmp_path)
    if not has_backup:
        shutil.rmtree(tmp_path / "backup")
    in_backup(tmp_path, name, {"w.weight": torch.ones(4, 4)})
    assert_refused(new.parent)


@pytest.mark.parametrize("name", ["scaler.pkl", "optimizer.pt"])
def test_a_file_with_a_saves_name_that_is_of_no_save_stays(name, tmp_path):
    in_backup(tmp_path, name, {"mean": 0.5})
    assert_refused(trainer_checkpoint(tmp_path / "run" / "checkpoint-20", 20).parent, saying=name)


def test_an_exported_model_is_not_replaced_by_a_checkpoint(tmp_path):
    in_backup(tmp_path, "model.safetensors", {"w.weight": torch.ones(4, 4)})
    assert_refused(trainer_checkpoint(tmp_path / "run" / "checkpoint-20", 20).parent, saying="records no step")


def test_a_file_that_cannot_be_judged_stays(tmp_path):
    in_backup(tmp_path, "restore.pt", [1, 2, 3])
    assert_refused(files(tmp_path, **{"restore.pt": 10}), saying="could not be checked")


def test_a_later_file_of_any_name_stays(tmp_path):
    in_backup(tmp_path, "weights", state(20))
    source = files(tmp_path, weights=10) / "weights"
    assert ckpt("restore", source, "--to", tmp_path / "backup", "--force", "--json").kinds("error") == ["would-lose"]
    assert torch.load(tmp_path / "backup" / "weights")["global_step"] == 20


def test_a_later_epoch_stays_where_steps_begin_anew_with_each(tmp_path):
    in_backup(tmp_path, "restore.pt", state(5) | {"epoch": 3})
    torch.save(state(90) | {"epoch": 2}, files(tmp_path) / "restore.pt")
    assert_refused(tmp_path / "run", saying="epoch 3")


def test_a_copy_that_has_lost_its_step_with_its_name_is_renewed_but_not_moved_back(tmp_path):
    for step in (10, 20):
        new = trainer_checkpoint(tmp_path / "run" / f"step_{step}", step)
        (new / "trainer_state.json").unlink()
        back_up(new.parent).expect(0)
        assert corpus.snapshot(tmp_path / "backup") == corpus.snapshot(new)
    cut(new / "model.safetensors")
    assert_refused(new.parent, saying="passed over")


def test_files_are_not_dropped_from_a_copy_of_an_unknown_step(tmp_path):
    old, new = (trainer_checkpoint(tmp_path / "run" / f"step_{step}", step) for step in (10, 20))
    for each in (old, new):
        (each / "trainer_state.json").unlink()
    torch.save({"scale": 10}, old / "scaler.pt")
    back_up(old.parent, "--tag", old.name).expect(0)
    assert_refused(old.parent, saying="scaler.pt")


def test_damage_that_no_checksum_shows_does_not_replace_the_same_step(tmp_path):
    saved = trainer_checkpoint(tmp_path / "run" / "checkpoint-10", 10)
    back_up(saved.parent).expect(0)
    back_up(saved.parent).expect(0)
    corpus.flip_bit(saved / "model.safetensors", (saved / "model.safetensors").stat().st_size - 3)
    assert_refused(saved.parent, saying="other values in w.weight")


def test_a_backup_whose_checksum_fails_is_replaced_by_the_same_step(tmp_path):
    run = corpus.copy_of("z2-bf16-w2-resume", tmp_path)
    back_up(run).expect(0)
    corpus.flip_master_bit(corpus.only(tmp_path / "backup", SHARD))
    back_up(run).expect(0)
    assert corpus.only(tmp_path / "backup", SHARD).read_bytes() == corpus.only(run, SHARD).read_bytes()


@pytest.mark.parametrize("flags", [(), ("--world-size", 3)])
def test_nan_in_a_shards_moments_does_not_replace_sound_ones(flags, tmp_path):
    run = corpus.copy_of("z2-bf16-w2-resume", tmp_path)
    back_up(run).expect(0)
    corpus.edit(
        corpus.only(run, SHARD),
        lambda saved: saved["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["exp_avg"][0].fill_(math.nan),
    )
    before = corpus.snapshot(tmp_path)
    assert "state holds NaN" in back_up(run, *flags).expect(2).out
    assert corpus.snapshot(tmp_path) == before


def test_nan_in_trainers_optimizer_does_not_replace_a_sound_one(tmp_path):
    new = backed_up_then_trained_on(tmp_path)
    corpus.edit(new / "optimizer.pt", lambda saved: saved["state"][0]["exp_avg"][3, 3].fill_(math.nan))
    assert_refused(new.parent, saying="NaN")


def test_nan_in_one_files_optimizer_does_not_replace_a_sound_one(tmp_path):
    in_backup(tmp_path, "restore.pt", state(10))
    saved = state(20)
    saved["optimizer"]["state"][0] = {"exp_avg": torch.full((2, 3), math.nan)}
    torch.save(saved, files(tmp_path) / "restore.pt")
    before = corpus.snapshot(tmp_path)
    assert back_up(tmp_path / "run").expect(2).kinds("error") == ["damaged-copy", "optimizer-nan"]
    assert corpus.snapshot(tmp_path) == before


def test_model_does_not_hide_that_the_optimizer_would_go(tmp_path):
    in_backup(tmp_path, "restore.pt", state(10))
    torch.save({"model": state(20)["model"], "global_step": 20}, files(tmp_path) / "restore.pt")
    save_file(state(0)["model"] | {"head": torch.ones(2)}, tmp_path / "wider.safetensors")
    assert_refused(tmp_path / "run", "--model", tmp_path / "wider.safetensors", saying="only at `weights`")


@pytest.mark.parametrize("to", ["backup/", "./backup//", "backup/.", "link", "link/", "backup/new/.."])
def test_a_later_step_stays_however_its_folder_is_typed(to, tmp_path, monkeypatch):
    in_backup(tmp_path, "restore.pt", state(20))
    (tmp_path / "link").symlink_to("backup")
    monkeypatch.chdir(tmp_path)
    result = ckpt("restore", files(tmp_path, **{"restore.pt": 10}), "--to", to, "--force", "--json")
    assert result.expect(2).kinds("error") == ["would-lose"]
    assert torch.load("backup/restore.pt")["global_step"] == 20


def test_a_later_step_that_is_saved_there_during_the_copy_stays(tmp_path, monkeypatch):
    in_backup(tmp_path, "restore.pt", state(10))
    run = files(tmp_path, **{"restore.pt": 20})
    at_operation(monkeypatch, 0, lambda: in_backup(tmp_path, "restore.pt", state(3000)), ["pwrite"])
    assert back_up(run).expect(2).kinds("error") == ["would-lose"]
    assert torch.load(tmp_path / "backup" / "restore.pt")["global_step"] == 3000


def test_links_to_the_source_give_way_to_copies(tmp_path):
    saved, backup = trainer_checkpoint(tmp_path / "run" / "checkpoint-10", 10), tmp_path / "backup"
    shutil.copytree(saved, backup, copy_function=os.symlink)
    (backup / "notes.txt").write_text("mine")
    wanted = corpus.snapshot(backup)
    back_up(saved.parent).expect(0)
    shutil.rmtree(saved)
    assert corpus.snapshot(backup) == wanted


def test_a_newer_whole_save_replaces_all_of_the_old_and_nothing_else(tmp_path):
    old, backup = trainer_checkpoint(tmp_path / "run" / "checkpoint-10", 10), tmp_path / "backup"
    torch.save({"scale": 10}, old / "scaler.pt")
    back_up(old.parent).expect(0)
    (backup / "notes.txt").write_text("mine")
    shutil.rmtree(old)
    new = trainer_checkpoint(old.parent / "checkpoint-20", 20)
    back_up(old.parent).expect(0)
    assert corpus.snapshot(backup) == corpus.snapshot(new) | {"notes.txt": b"mine"}


def test_a_damaged_backup_is_mended_and_other_tags_stay(tmp_path):
    run, backup = tags(tmp_path), tmp_path / "backup"
    back_up(run, "--tag", "global_step9").expect(0)
    back_up(run).expect(0)
    cut(backup / "global_step10" / SHARD)
    back_up(run).expect(0)
    assert corpus.snapshot(backup) == corpus.snapshot(run)


def test_an_export_is_not_written_beside_another_saves_optimizer(tmp_path):
    older, newer = (trainer_checkpoint(tmp_path / f"checkpoint-{step}", step) for step in (10, 20))
    assert ckpt("convert-zero", newer, older, "--force", "--json").expect(2).kinds("error") == ["would-lose"]
    assert load_file(older / "model.safetensors")["w.weight"][0, 0] == 10
