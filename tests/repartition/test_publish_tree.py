"""A folder appears whole or not at all, and replacing one harms nothing else."""

import json
import os
import shutil
import subprocess
import sys

import fsspec
import pytest

from ckpt_cli.core.data.pieces import InMemory, Zeros
from ckpt_cli.core.dtypes import FLOAT32, UINT8
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.remote import location_of
from ckpt_cli.core.publish.transaction import REPLACED
from ckpt_cli.core.publish.write import WriteOptions, publish_tree
from ckpt_cli.core.stream.output import OutputFile

FORCE = WriteOptions(force=True, fsync=False)


def save(mark, tag="step1", ranks=1, beside=()):
    shards = [f"{tag}/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(ranks)]
    return dict.fromkeys([*shards, f"{tag}/mp_rank_00_model_states.pt", *beside], mark) | {"latest": tag}


def publish(files, to, options=FORCE, inputs=(), **more):
    outputs = [OutputFile.of(name, text.encode()) for name, text in files.items()]
    return publish_tree(outputs, location_of(to), [Location(str(p)).open() for p in inputs], options, **more)


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def held(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {name: path.read_text() for path in paths if "ckpt-partial" not in (name := str(path.relative_to(folder)))}


MINE = {"notes.txt": "mine", "step0/mp_rank_00_model_states.pt": "older", "step1/notes.txt": "mine too"}
BESIDE = ("trainer_state.json", "scheduler.pt")
SITUATIONS = {
    "nothing there": ({}, save("new"), {}),
    "an earlier output": (save("old", ranks=2, beside=BESIDE), save("new", beside=BESIDE), {}),
    "among other files": (save("old", ranks=2), save("new"), MINE),
    "several files to replace": (save("old", beside=BESIDE), save("new", beside=BESIDE), {"notes.txt": "mine"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("is_kill", [True, False], ids=["kill", "ctrl-c"])
@pytest.mark.parametrize(
    ("situation", "can_exchange"), [*((name, True) for name in SITUATIONS), ("among other files", False)]
)
def test_interrupted_at_every_file_operation(situation, can_exchange, is_kill, tmp_path):
    old, new, mine = SITUATIONS[situation]
    (tmp_path / "start").mkdir()
    make(tmp_path / "start" / "out", old | mine)
    plan = json.dumps({"files": new, "is_kill": is_kill, "can_exchange": can_exchange})
    last = int(subprocess.check_output([sys.executable, "-m", "support.tree_interruptions", tmp_path, plan]))
    is_one_step = not is_kill or (can_exchange and sys.platform == "linux" and situation != "several files to replace")
    outcomes = set()
    for home in (tmp_path / str(count) for count in range(last + 1)):
        found = held(home)
        visible = {name.removeprefix("out/"): text for name, text in found.items() if REPLACED not in name}
        outcomes.add("new" if visible == new | mine else "old")
        if visible not in (old | mine, new | mine):
            assert not is_one_step
            assert not {"old", "new"} <= set(visible.values())
            aside = {name.partition(f"{REPLACED}-1/")[2]: text for name, text in found.items()}
            assert (old | mine).items() <= (visible | aside).items()
        publish(new, home / "out")
        assert new.items() <= held(home / "out").items()
        assert set(mine.values()) <= set(held(home).values())
        assert not list(home.rglob("*ckpt-partial"))
    assert visible == new | mine
    assert outcomes == {"old", "new"}


def test_a_folder_that_is_not_empty_needs_force(tmp_path):
    make(tmp_path, {"notes.txt": "mine"})
    with pytest.raises(CkptError, match=r"already holds notes\.txt\nPass --force"):
        publish(save("new"), tmp_path, WriteOptions())
    assert held(tmp_path) == {"notes.txt": "mine"}


def test_the_current_folder_is_filled_and_not_swapped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    publish(save("new"), ".", WriteOptions())
    assert sorted(os.listdir(".")) == ["latest", "step1"]


def test_a_link_to_a_folder_stays_a_link(tmp_path):
    make(tmp_path / "real", save("old"))
    (tmp_path / "link").symlink_to("real")
    publish(save("new"), tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert held(tmp_path / "real") == save("new")


def test_a_tag_is_not_replaced_through_a_link(tmp_path):
    make(tmp_path / "other-run", save("old"))
    (tmp_path / "out").mkdir()
    (tmp_path / "out/step1").symlink_to(tmp_path / "other-run/step1")
    with pytest.raises(CkptError, match="is in the way"):
        publish(save("new"), tmp_path / "out")
    assert held(tmp_path / "other-run") == save("old")


def test_force_keeps_other_tags_and_drops_the_rest_of_a_replaced_set(tmp_path):
    make(tmp_path, save("old", beside=["model.safetensors", "rng_state_0.pth", "rng_state_1.pth"]))
    new = save("new", "step2", beside=["model.safetensors.index.json", "rng_state.pth"])
    publish(new, tmp_path)
    assert held(tmp_path) == save("old") | new


def test_a_trainers_one_tag_goes_with_the_save_that_it_is_part_of(tmp_path):
    make(tmp_path, save("old", beside=BESIDE))
    publish(new := save("new", "step2", beside=BESIDE), tmp_path)
    assert held(tmp_path) == new


@pytest.mark.parametrize(
    ("old", "to", "words"),
    [
        ({"out": "a file"}, "out", "is a file"),
        ({"out/step2": "a file"}, "out", "in the way"),
        ({"out/latest/mine": "in a folder"}, "out", "in the way"),
        (save("old"), "step1", "is a tag folder"),
        (save("old"), "step1/inside", "is a tag folder"),
        (save("old", "step0") | save("old", beside=BESIDE), ".", "holds another checkpoint, step0"),
    ],
)
def test_force_is_not_enough(old, to, words, tmp_path):
    make(tmp_path, old)
    with pytest.raises(CkptError, match=words):
        publish(save("new", "step2", beside=BESIDE), tmp_path / to)
    assert held(tmp_path) == old


@pytest.mark.parametrize("to", ["run", "link", "real"])
def test_never_over_inputs(to, tmp_path):
    make(tmp_path, {"real/data.pt": "input", "run/deep/other": ""})
    (tmp_path / "run/deep/data.pt").symlink_to(tmp_path / "real/data.pt")
    (tmp_path / "link").symlink_to("run")
    with pytest.raises(CkptError, match="is being read"):
        publish(save("new"), tmp_path / to, inputs=[tmp_path / "run/deep/data.pt"])


def test_names_may_not_lead_out(tmp_path):
    with pytest.raises(CkptError, match="not inside"):
        publish({"../escaped": ""}, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_disk_space_is_checked_first(tmp_path):
    huge = OutputFile("huge", [Zeros(UINT8, 2 * shutil.disk_usage(tmp_path).total)])
    with pytest.raises(CkptError, match="not enough disk space") as caught:
        publish_tree([huge], Location(str(tmp_path / "a" / "out")), [], FORCE)
    assert caught.value.path == str(tmp_path / "a" / "out")
    assert not list(tmp_path.iterdir())


def test_the_caller_sees_nan_and_can_still_stop_it(tmp_path):
    def refuse(published):
        raise ValueError(f"{published.non_finite['w'].nan} NaN")

    file = OutputFile("weights", [InMemory(b"\xff" * 8, FLOAT32)], watched={0: "w"})
    with pytest.raises(ValueError, match="2 NaN"):
        publish_tree([file], Location(str(tmp_path / "out")), [], FORCE, refuse)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fsync", [True, False])
def test_every_file_and_folder_is_synced_unless_that_is_off(fsync, tmp_path, monkeypatch):
    synced, real = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: (synced.add(os.fstat(descriptor).st_ino), real(descriptor)))
    publish(save("new"), tmp_path / "out", WriteOptions(fsync=fsync))
    assert synced == {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*")) if fsync}


def test_a_url_takes_a_new_folder_only(tmp_path):
    url, memory = f"memory://{tmp_path.name}/out", fsspec.filesystem("memory")
    publish(save("new"), url)
    with pytest.raises(CkptError, match="cannot be replaced in one step"):
        publish(save("newer"), url)
    found = {path.partition("/out/")[2]: memory.cat(path).decode() for path in memory.find(url)}
    memory.rm(url, recursive=True)
    assert found == save("new")


def test_a_url_that_can_only_be_read_is_refused():
    with pytest.raises(CkptError, match="can only be read"):
        publish(save("new"), "http://127.0.0.1:9/copy")
