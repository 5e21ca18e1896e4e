"""`save` and `Restorer` with plain torch."""

import argparse
import errno
import itertools
import json
import os
import pathlib
import time

import numpy as np
import pytest
import torch

from ckpt_cli import CkptError, DamagedError, Restorer, save
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.operations.restore import RestoreOptions, restore
from ckpt_cli.core.trainers.registry import primary_of
from ckpt_cli.core.trainers.restorer import backup_name
from support.cli import ckpt
from support.corpus import assert_same_bits, edit, snapshot
from support.crashed_runs import cut, state
from support.interruptions import killed_at
from support.training_runs import Net, batch


def step_in(path):
    return torch.load(path)["global_step"]


def no_links(*_):
    raise OSError(errno.EPERM, "this mount has no hard links")


@pytest.fixture
def waits(monkeypatch):
    waited = []
    monkeypatch.setattr(time, "sleep", waited.append)
    return waited


@pytest.mark.parametrize(
    ("name", "backup"),
    [("restore.pt", "restore_backup.pt"), ("a.pth.tar", "a_backup.pth.tar"), ("lr0.1", "lr0.1_backup")],
)
def test_the_previous_file_becomes_the_backup(tmp_path, name, backup):
    folder = tmp_path / "new" / "folder"
    for step in (1, 2, 3):
        save(state(step), folder / name)
    assert {path.name: step_in(path) for path in folder.iterdir()} == {name: 3, backup: 2}
    assert primary_of(backup_name(name))[0] == name
    save(state(4), folder / name, keep_backup=False)
    assert {path.name: step_in(path) for path in folder.iterdir()} == {name: 4, backup: 2}


def test_a_damaged_file_does_not_displace_the_backup(tmp_path):
    for step in (1, 2):
        save(state(step), tmp_path / "a.pt")
    cut(tmp_path / "a.pt")
    save(state(3), tmp_path / "a.pt")
    assert (step_in(tmp_path / "a.pt"), step_in(tmp_path / "a_backup.pt")) == (3, 1)


@pytest.mark.parametrize(("keep_backup", "has_links"), [(True, True), (True, False), (False, True)])
def test_save_may_be_killed_at_every_file_operation(tmp_path, monkeypatch, keep_backup, has_links):
    if not has_links:
        monkeypatch.setattr(os, "link", no_links)
    new, seen = state(3), set()
    for number in itertools.count():
        path = tmp_path / str(number) / "restore.pt"
        save(state(1), path)
        save(state(2), path)
        was_killed = killed_at(number, lambda path=path: save(new, path, keep_backup))
        found = restore(Location(str(path.parent)), RestoreOptions()).choice
        assert (found.save.path.path, found.level, found.skipped) == (str(path), "full", [])
        assert torch.equal(torch.load(path)["model"]["weight"], state(found.save.step)["model"]["weight"])
        seen.add((found.save.step, step_in(path.with_name("restore_backup.pt"))))
        save(state(4), path)
        assert sorted(os.listdir(path.parent)) == ["restore.pt", "restore_backup.pt"]
        if not was_killed:
            break
    assert seen == ({(2, 1), (3, 1), (3, 2)} if keep_backup else {(2, 1), (3, 1)})


@pytest.mark.parametrize("operation", ["fsync", "replace", "mkdir"])
def test_transient_errors_are_retried_with_back_off(tmp_path, monkeypatch, waits, operation):
    save(state(1), tmp_path / "a.pt")
    real, calls = getattr(os, operation), itertools.count()

    def flaky(*args, **options):
        if next(calls) < 3:
            raise OSError(errno.ESTALE, "stale handle")
        return real(*args, **options)

    monkeypatch.setattr(os, operation, flaky)
    save(state(2), tmp_path / "a.pt")
    assert waits == [0.1, 0.2, 0.4]
    assert (step_in(tmp_path / "a.pt"), step_in(tmp_path / "a_backup.pt")) == (2, 1)


@pytest.mark.parametrize(("number", "retries"), [(errno.EIO, 4), (errno.ENOSPC, 0)])
def test_the_last_failure_is_raised_and_the_old_files_stay(tmp_path, monkeypatch, waits, number, retries):
    save(state(1), tmp_path / "a.pt")
    before, real = snapshot(tmp_path), torch.save

    class Failing:
        """Fails inside torch's own writer, which then raises a RuntimeError over it."""

        def __init__(self, file):
            self.flush, self.writes = file.flush, itertools.count()

        def write(self, content):
            if next(self.writes) > 2:
                raise OSError(number, os.strerror(number))
            return len(content)

    monkeypatch.setattr(torch, "save", lambda value, file: real(value, Failing(file)))
    with pytest.raises(OSError, match=os.strerror(number)):
        save(state(2), tmp_path / "a.pt", retries=4)
    assert (len(waits), snapshot(tmp_path)) == (retries, before)


def test_dtype_narrows_the_weights_and_nothing_else(tmp_path):
    model, optimizer, _ = run_parts()
    train(model, optimizer, None, None, 1)
    weights = model.state_dict()
    weights.update(tied=weights["a.weight"], count=torch.tensor([2**24 + 1]))
    save({"model": weights, "adam": optimizer.state_dict(), "loss": torch.tensor(0.1)}, tmp_path / "a.pt", dtype="fp16")
    saved = torch.load(tmp_path / "a.pt")
    assert torch.equal(saved["model"]["a.weight"], weights["a.weight"].half())
    assert saved["model"]["tied"].data_ptr() == saved["model"]["a.weight"].data_ptr()
    assert saved["model"]._metadata == weights._metadata
    assert saved["model"]["count"].item() == 2**24 + 1
    assert {saved["adam"]["state"][0]["exp_avg_sq"].dtype, saved["loss"].dtype, weights["tied"].dtype} == {
        torch.float32
    }
    with pytest.raises(CkptError, match="big overflows"):
        save({"big": torch.tensor([7e4])}, tmp_path / "a.pt", dtype=torch.float16)


def run_parts(seed=0, kind="AdamW", **net):
    torch.manual_seed(seed)
    model = Net(dropout=0.3, **net)
    optimizer = getattr(torch.optim, kind)(model.parameters(), 0.05)
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3, 5], np.float64(0.5))


def train(model, optimizer, scheduler, restorer, until, scaler=None):
    losses, scaler = [], scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in range(restorer.global_step if restorer else 0, until):
        loss = model(batch(step))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append((loss.item(), scaler.get_scale()))
        if restorer:
            scheduler.step()
            assert restorer.step() == (restorer.global_step % restorer.every == 0)
    return losses


def run(folder, until, seed=0, **options):
    parts, scaler = run_parts(seed), torch.amp.GradScaler("cpu", growth_interval=3)
    restorer = Restorer(folder, *parts, scaler, every=2, **options)
    return restorer, train(*parts, restorer, until, scaler)


def test_a_restarted_loop_gives_the_same_losses(tmp_path):
    first, whole = run(tmp_path / "whole", 8)
    assert not first.resumed
    run(tmp_path / "run", 5)
    second, losses = run(tmp_path / "run", 8, seed=1)
    assert (second.resumed.level, second.resumed.global_steps, losses) == ("full", 4, whole[4:])


def test_a_damaged_primary_is_set_aside_and_only_damage_is_an_error(tmp_path, caplog):
    _, whole = run(tmp_path, 5)
    cut(tmp_path / "restore.pt")
    torn = (tmp_path / "restore.pt").read_bytes()
    assert run(tmp_path, 5, seed=1)[1] == whole[2:]
    assert "is truncated" in caplog.text
    assert (tmp_path / ".ckpt-set-aside" / "restore.pt").read_bytes() == torn
    for name in ("restore.pt", "restore_backup.pt"):
        cut(tmp_path / name)
    with pytest.raises(DamagedError, match="holds no checkpoint that can be resumed from"):
        run(tmp_path, 5)


def test_arguments_are_recorded_and_checked(tmp_path, caplog):
    run(tmp_path, 2, args=argparse.Namespace(lr=0.1, data=pathlib.Path("d"), sizes=(1, 2), make=Net))
    recorded = json.loads((tmp_path / "log" / "args.json").read_text())
    assert recorded == {"lr": 0.1, "data": "d", "sizes": [1, 2], "make": str(Net)}
    before = snapshot(tmp_path)
    with pytest.raises(CkptError, match="only in this run: depth"):
        run(tmp_path, 2, args={**recorded, "depth": 2})
    assert snapshot(tmp_path) == before
    assert run(tmp_path, 2, args={**recorded, "depth": 2, "lr": 0.2}, ignore_args=["depth"])[0].global_step == 2
    assert [each.getMessage() for each in caplog.records] == ["The argument lr was 0.1, and is now 0.2"]


def test_half_precision_weights_come_back_in_the_models_dtype(tmp_path):
    parts = run_parts()
    train(*parts, Restorer(tmp_path, *parts, every=2, dtype=torch.bfloat16), 2)
    assert torch.load(tmp_path / "restore.pt")["model"]["a.weight"].dtype == torch.bfloat16
    model, optimizer, scheduler = run_parts(seed=1)
    Restorer(tmp_path, model, optimizer, scheduler)
    assert model.a.weight.dtype == torch.float32
    assert torch.equal(model.a.weight, parts[0].a.weight.bfloat16().float())
    assert torch.equal(*(each.state_dict()["state"][0]["exp_avg_sq"] for each in (optimizer, parts[1])))


@pytest.mark.parametrize(
    ("change", "level", "step"),
    [({"kind": "Adam"}, "no-optimizer", 2), ({"swapped": True}, "no-optimizer", 2), ({"classes": 3}, "partial", 0)],
)
def test_a_changed_run_steps_down_only_if_allowed(tmp_path, change, level, step):
    run(tmp_path, 2)
    parts = run_parts(1, **change)
    with pytest.raises(CkptError, match=f"can resume only at level `{level}`"):
        Restorer(tmp_path, *parts)
    restorer = Restorer(tmp_path, *parts, at_least="partial")
    assert (restorer.resumed.level, restorer.global_step, dict(parts[1].state)) == (level, step, {})
    assert torch.equal(parts[0].a.weight, torch.load(tmp_path / "restore.pt")["model"]["a.weight"])


@pytest.mark.parametrize("until", [2, 4])
def test_the_newest_save_wins_after_the_count_starts_anew(tmp_path, until):
    run(tmp_path, 4 if until == 2 else 2)
    parts = run_parts(1, classes=3)
    restorer = Restorer(tmp_path, *parts, every=until, at_least="partial")
    train(*parts, restorer, until)
    found = ckpt("restore", tmp_path, "--json").expect(0).json
    assert (found["path"], found["global_steps"], found["skipped"]) == (str(tmp_path / "restore.pt"), until, [])
    again = run_parts(2, classes=3)
    assert Restorer(tmp_path, *again).global_step == until
    assert_same_bits(again[0].state_dict(), parts[0].state_dict())


def test_diverged_weights_are_not_saved(tmp_path):
    model, optimizer, _ = run_parts()
    restorer = Restorer(tmp_path, model, optimizer, every=1)
    restorer.step()
    model.b.bias.data[0] = float("nan")
    with pytest.raises(CkptError, match=r"NaN or Inf is in b\.bias"):
        restorer.step()
    assert step_in(tmp_path / "restore.pt") == 1


def test_state_that_would_not_load_again_is_refused_at_the_start(tmp_path):
    model, optimizer, scheduler = run_parts()
    scheduler.note = pathlib.PurePosixPath("x")
    with pytest.raises(CkptError, match=r"scheduler\.note is a PurePosixPath"):
        Restorer(tmp_path, model, optimizer, scheduler)
    Restorer(tmp_path, model, optimizer, scheduler, trusted=True).save()
    del scheduler.note
    with pytest.raises(CkptError, match="pass trusted=True"):
        Restorer(tmp_path, model, optimizer, scheduler)
    assert Restorer(tmp_path, model, optimizer, scheduler, trusted=True).resumed
    assert scheduler.note.name == "x"


def test_format_1_opens_and_a_later_format_is_refused(tmp_path):
    """Spelled out, so that no change to the writer can change what this test reads."""
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    moments = {0: {"momentum_buffer": torch.full((1, 2), 3.0)}, 1: {"momentum_buffer": torch.ones(1)}}
    group = {"lr": 0.25, "momentum": 0.9, "dampening": 0, "weight_decay": 0, "nesterov": False, "params": [0, 1]}
    format_1 = {
        "ckpt_format": 1,
        "global_step": 7,
        "args": {"lr": 0.1},
        "random": [],
        "model": {"weight": torch.tensor([[1.0, 2.0]]), "bias": torch.tensor([3.0])},
        "optimizer": {"state": moments, "param_groups": [group]},
        "scheduler": None,
        "scaler": None,
        "classes": {"optimizer": "SGD"},
        "parameters": [["weight", "bias"]],
    }
    torch.save(format_1, tmp_path / "restore.pt")
    restorer = Restorer(tmp_path, model, optimizer, args={"lr": 0.1})
    assert (restorer.global_step, model.weight.tolist(), optimizer.param_groups[0]["lr"]) == (7, [[1, 2]], 0.25)
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[3, 3]]
    restorer.save()
    assert torch.load(tmp_path / "restore.pt").keys() >= format_1.keys()
    edit(tmp_path / "restore.pt", lambda saved: saved.update(ckpt_format=2))
    with pytest.raises(CkptError, match="has format 2"):
        Restorer(tmp_path, model, optimizer)
