"""What `ckpt restore` refuses although a checkpoint is left, and the ways past."""

import json
import os
import shutil
import zipfile

import pytest
import torch

import ckpt_cli
from support import corpus
from support.cli import ckpt
from support.corpus import copy_of, edit, snapshot
from support.crashed_runs import MODEL_FILE, SHARD, cut, files, state, tags, trainer_checkpoint
from support.hints import AWKWARD, flag_in, follows


@pytest.fixture
def folder(tmp_path):
    (tmp_path / AWKWARD).mkdir()
    return tmp_path / AWKWARD


def refusal(run, *flags, kind):
    """The hint. Nothing may have changed beside the run either."""
    before = snapshot(run.parent)
    error = ckpt("restore", run, *flags, "--json").expect(2).json["error"]
    assert (error["kind"], snapshot(run.parent)) == (kind, before)
    return error["hint"]


def assert_always_refused(run, kind):
    assert ckpt("restore", run, "--print-path").expect(2).out == ""
    refusal(run, "--apply", kind=kind)
    refusal(run, "--to", run.parent / "out", kind=kind)
    with pytest.raises(ckpt_cli.CkptError) as caught:
        ckpt_cli.restore(run)
    assert caught.value.kind == kind
    return refusal(run, kind=kind)


def printed(run, *flags):
    return ckpt("restore", run, "--print-path", *flags).expect(0).out.strip()


@follows
@pytest.mark.parametrize("more", [[], ["--apply"], ["--to", "out"]])
def test_a_path_alone_is_given_only_at_the_level_that_was_asked_for(folder, more, monkeypatch):
    monkeypatch.chdir(folder)
    run = copy_of("z2-bf16-w2-resume", folder)
    corpus.only(run, SHARD).unlink()
    (run / "latest").unlink()
    before = snapshot(folder)
    refused = ckpt("restore", run, "--print-path", *more).expect(2)
    hint = refusal(run, "--at-least", "no-optimizer", *more, kind="below-level")
    assert (refused.out, snapshot(folder)) == ("", before)
    path = printed(run, *more, *flag_in(hint, "--at-least"))
    assert ckpt_cli.restore(path).level == "weights"
    assert "ckpt_cli.resume(engine," in ckpt("restore", path).expect(0).out


def test_damage_that_only_the_copying_finds_counts_against_the_level(folder):
    run = copy_of("z2-bf16-w2-resume", folder)
    corpus.flip_master_bit(corpus.only(run, SHARD))
    refusal(run, "--to", folder / "out", "--at-least", "full", kind="below-level")


@follows
@pytest.mark.parametrize("case", ["hf-llama-z2", "lightning-z2"])
def test_a_folder_whose_latest_leads_elsewhere_is_no_path_to_resume_from(folder, case):
    run = copy_of(case, folder)
    path = printed(run)
    with open(f"{path}/latest", "r+") as pointer:
        tag = pointer.read()
        pointer.truncate(0)
    refused = ckpt("restore", path, "--print-path").expect(2)
    assert (refused.out, "--apply" in refused.err) == ("", True)
    assert printed(path, "--apply") == path
    with open(f"{path}/latest") as pointer:
        assert pointer.read() == tag


def deflate(path):
    """Torch still loads it."""
    with zipfile.ZipFile(path) as old:
        entries = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name, content in entries.items():
            new.writestr(name, content)


@follows
@pytest.mark.parametrize(("older", "newer"), [("restore_backup.pt", "restore.pt"), ("step=10.ckpt", "step=20.ckpt")])
def test_what_cannot_be_checked_is_neither_called_damaged_nor_passed_over_unasked(folder, older, newer):
    run = files(folder, **{older: 10, newer: 20})
    deflate(run / newer)
    unread = (run / newer).read_bytes()
    hint = assert_always_refused(run, "unread-candidate")
    assert printed(run, *flag_in(hint, "--tag")) == str(run / older)
    accepted = ckpt("restore", run, "--apply", "--json", *flag_in(hint, "--accept")).expect(0)
    assert (accepted.json["skipped"][0]["damaged"], accepted.kinds("warnings")) == (False, ["unread-candidate"])
    assert torch.load(accepted.json["path"])["global_step"] == 10
    assert unread in snapshot(run).values()


def started(run, version, step, name=None, home=None, **settings):
    """A start of Lightning's, which saved unless `step` is None."""
    logs = run / "lightning_logs" / f"version_{version}"
    logs.mkdir(parents=True)
    (logs / "hparams.yaml").write_text(json.dumps(settings))
    if step is None:
        return None
    path = (home or logs) / "checkpoints" / (name or f"step={step}.ckpt")
    path.parent.mkdir(exist_ok=True)
    torch.save(state(step) | {"hyper_parameters": settings}, path)
    return written_at(path, version)


def written_at(path, day):
    for each in (path, *path.rglob("*")):
        os.utime(each, (1e9 + 86400 * day,) * 2)
    return path


def other_version(run):
    return started(run, 0, 900, "last.ckpt", lr=0.1), started(run, 1, 200, "last.ckpt", lr=0.01)


def no_hyperparameters(run):
    return started(run, 0, 900), started(run, 1, 200)


def died_in_its_first_save(run):
    cut(started(run, 1, 200, lr=0.01))
    return started(run, 0, 900, lr=0.1), None


def died_before_its_first_save(run):
    return started(run, 0, 900, lr=0.1), started(run, 1, None, lr=0.01)


def one_folder_for_both(run):
    return started(run, 0, 900, home=run, lr=0.1), started(run, 1, 200, home=run, lr=0.01)


def logged(run, step, day, *losses):
    path = trainer_checkpoint(run / f"checkpoint-{step}", step)
    history = [{"loss": loss} for loss in losses]
    (path / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": history}))
    return written_at(path, day)


def trainers_folder_used_again(run):
    return logged(run, 900, 0, 3.0, 2.0), logged(run, 200, 1, 3.5)


def another_model(run):
    new = trainer_checkpoint(run / "checkpoint-200", 200, head=torch.ones(2))
    return written_at(trainer_checkpoint(run / "checkpoint-900", 900), 0), new


@follows
@pytest.mark.parametrize(
    "make",
    [
        *(other_version, no_hyperparameters, died_in_its_first_save, died_before_its_first_save),
        *(one_folder_for_both, trainers_folder_used_again, another_model),
    ],
)
def test_an_old_experiment_is_not_taken_for_its_higher_step(folder, make):
    run = folder / "run"
    old, new = make(run)
    hint = assert_always_refused(run, "several-runs")
    assert printed(run, *flag_in(hint, "--tag")) == printed(run, *flag_in(hint, "--accept")) == str(old)
    assert new is None or printed(run, "--tag", new) == str(new)


def resumed(run):
    return [started(run, version, step, lr=float("nan")) for version, step in enumerate((200, 900))][1]


def resumed_and_died(run):
    cut(started(run, 1, 950, lr=0.1))
    started(run, 2, None, lr=0.1)
    return started(run, 0, 900, lr=0.1)


def resumed_without_hyperparameters(run):
    return [started(run, version, step) for version, step in enumerate((200, 900))][1]


def resumed_with_another_rate(run):
    started(run, 0, 200, home=run, lr=0.1)
    return started(run, 1, 900, home=run, lr=0.01)


def copied_in_any_order(run):
    logged(run, 200, 1, 3.0)
    return logged(run, 900, 0, 3.0, 2.0)


@pytest.mark.parametrize(
    "make",
    [resumed, resumed_and_died, resumed_without_hyperparameters, resumed_with_another_rate, copied_in_any_order],
)
def test_the_starts_of_one_run_need_no_flag(folder, make):
    newest = make(folder)
    found = ckpt("restore", folder, "--json").expect(0).json
    assert (found["path"], found["warnings"]) == (str(newest), [])


def test_a_version_that_is_named_has_no_rivals(folder, monkeypatch):
    old, _ = died_before_its_first_save(folder)
    monkeypatch.chdir(old.parents[1])
    assert (printed(old.parents[1]), printed(".")) == (str(old), "checkpoints/step=900.ckpt")


def test_a_weight_that_its_master_does_not_give_is_refused_with_flags_that_restore_has(folder):
    run = tags(folder)
    edit(run / "global_step10" / MODEL_FILE, lambda saved: saved["module"]["embed.weight"].add_(1))
    hint = assert_always_refused(run, "masters-differ-from-copy")
    assert "--without-masters" not in hint
    refusal(run, "--to", folder / "out", "--world-size", 3, kind="masters-differ-from-copy")
    assert printed(run, "--tag", "global_step9") == str(run / "global_step9")
    assert printed(run, *flag_in(hint, "--accept")) == str(run / "global_step10")


def test_a_resize_is_refused_until_the_frozen_parameters_are_confirmed(folder):
    run, flags = copy_of("z1-bf16-w2-frozen", folder), ["--to", folder / "out", "--stage", 3]
    hint = refusal(run, *flags, kind="taken-as-frozen")
    done = ckpt("restore", run, *flags, *flag_in(hint, "--accept"), "--json").expect(0)
    assert done.kinds("warnings") == ["taken-as-frozen"]
    ckpt("diff-state", run, folder / "out").expect(0)


@pytest.mark.parametrize(
    ("case", "settling"), [("z2-bf16-w3", ["--no-round-robin"]), ("z3-bf16-w3", ["--sub-group-size", 10**9])]
)
def test_a_resize_is_refused_until_it_is_told_what_no_saved_config_says(folder, case, settling):
    run, flags = copy_of(case, folder), ["--to", folder / "out", "--world-size", 2]
    for path in run.rglob("*model_states.pt"):
        edit(path, lambda saved: saved.update(ds_config="ds_config.json"))
    assert settling[0] in refusal(run, *flags, kind="config-unknown")
    assert ckpt("restore", run, *flags, *settling, "--json").expect(0).kinds("warnings") == []


@pytest.mark.parametrize(
    ("case", "flags"),
    [
        ("z3-bf16-w3", ["--round-robin"]),
        ("z3-bf16-w3", ["--stage", 2, "--sub-group-size", 20]),
        ("z2-bf16-w3", ["--sub-group-size", 20]),
        ("z0-bf16-w2", ["--sub-group-size", 20]),
        ("z0-bf16-w2", ["--no-round-robin"]),
    ],
)
def test_a_flag_of_another_stage_is_an_error(folder, case, flags):
    refusal(copy_of(case, folder), "--to", folder / "out", *flags, kind="usage")


def test_also_is_an_error_where_no_tag_has_ranks(folder):
    run = files(folder, **{"restore.pt": 10})
    refusal(run, "--also", shutil.copytree(run, folder / "other"), kind="usage")
