"""`restore --to --force`, as from cron: the backup may be the only sound copy by the next time."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from support import corpus
from support.cli import ckpt
from support.crashed_runs import SHARD, cut, tags, trainer_checkpoint


def back_up(run, *flags):
    return ckpt("restore", run, "--to", run.parent / "backup", "--force", "--json", *flags)


def assert_refused(run, *flags):
    before = corpus.snapshot(run.parent)
    assert back_up(run, *flags).expect(2).kinds("error") == ["would-lose"]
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
