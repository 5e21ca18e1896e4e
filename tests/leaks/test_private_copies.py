"""What is made from a private file is no more readable than that file."""

import os
import stat

import pytest
import torch

import ckpt_cli
from support import corpus
from support.cli import ckpt
from support.leaks import llama, tokenizer


@pytest.fixture(autouse=True)
def _usual_umask(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield
    os.umask(before)


def set_modes(folder, mode):
    for path in (folder, *folder.rglob("*")):
        path.chmod(mode | (mode & 0o444) >> 2 if path.is_dir() else mode)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def file_modes(place):
    return {mode_of(path) for path in (place, *place.rglob("*")) if path.is_file() and path.name != "latest"}


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644], ids=oct)
@pytest.mark.parametrize(
    "line",
    [
        "convert-zero {} out --max-shard-size 10KB",
        "convert-zero {} out.pt",
        "restore {} --to out",
        "restore {} --to out --world-size 3",
        "inspect {} --report out.md",
    ],
)
def test_an_output_is_as_private_as_its_source(line, mode, tmp_path):
    run = corpus.copy_of("hf-llama-z2", tmp_path)
    set_modes(run, mode)
    ckpt(*line.format(run).split()).expect(0)
    (out,) = tmp_path.glob("out*")
    assert file_modes(out) == {mode}


def test_each_side_file_keeps_its_own_privacy(tmp_path):
    llama().save_pretrained("run")
    tokenizer().save_pretrained("run")
    set_modes(tmp_path / "run", 0o644)
    (tmp_path / "run/chat_template.jinja").chmod(0o600)
    ckpt("convert-zero", "run", "out").expect(0)
    private = {path.name: mode_of(path) for path in (tmp_path / "out").iterdir() if mode_of(path) != 0o644}
    assert private == {"chat_template.jinja": 0o600}


def test_an_average_is_as_private_as_its_most_private_input(tmp_path):
    for name, mode in (("a.pt", 0o600), ("b.pt", 0o644)):
        torch.save({"w": torch.rand(2)}, name)
        (tmp_path / name).chmod(mode)
    ckpt("average", "a.pt", "b.pt", "--output", "mean.pt").expect(0)
    assert mode_of(tmp_path / "mean.pt") == 0o600


def test_a_copy_of_a_closed_folder_is_closed(tmp_path):
    run = corpus.copy_of("z2-fp32-w2", tmp_path)
    set_modes(run, 0o644)
    run.chmod(0o700)
    ckpt("restore", run, "--to", "out").expect(0)
    assert file_modes(tmp_path / "out") == {0o600}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to any group")
def test_what_one_group_may_read_is_not_shown_to_another(tmp_path):
    torch.save({"w": torch.rand(2)}, "a.pt")
    os.chown("a.pt", -1, os.getegid() + 1)
    (tmp_path / "a.pt").chmod(0o640)
    ckpt("convert-zero", "a.pt", "out.pt").expect(0)
    assert mode_of(tmp_path / "out.pt") == 0o600


def test_what_replaces_a_private_file_is_private(tmp_path):
    torch.save({"w": torch.rand(2)}, "a.pt")
    (tmp_path / "out.pt").touch(0o600)
    ckpt("convert-zero", "a.pt", "out.pt", "--force").expect(0)
    assert mode_of(tmp_path / "out.pt") == 0o600


def test_a_private_save_and_its_backup_stay_private(tmp_path):
    model = torch.nn.Linear(2, 2)
    restorer = ckpt_cli.Restorer("run", model, torch.optim.SGD(model.parameters()), args={"lr": 1})
    restorer.save()
    set_modes(tmp_path / "run", 0o600)
    for _ in range(2):
        restorer.step()
        restorer.save()
    assert {path.name: mode_of(path) for path in (tmp_path / "run").rglob("*.pt")} == {
        "restore.pt": 0o600,
        "restore_backup.pt": 0o600,
    }
