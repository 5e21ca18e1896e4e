"""`--apply` and `--to`: what they change, and that nothing is ever lost."""

import itertools
import os
import shutil
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch

from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.operations import restore as operation
from ckpt_cli.core.runs import in_progress
from support import corpus, crashed_runs
from support.cli import ckpt
from support.corpus import copy_of, edit, flip_master_bit, snapshot
from support.crashed_runs import MODEL_FILE, SHARD, cut, files, tags, torn_tag, torn_trainer, trainer_checkpoint
from support.faults import at_operation
from support.interruptions import killed_at

# A crash; then the step to resume at, where it must lie afterwards, and what is set aside.
CRASHES = [
    (crashed_runs.torn_tag, 9, "global_step9", "latest"),
    (crashed_runs.torn_trainer, 2, "checkpoint-2", "checkpoint-4"),
    (crashed_runs.torn_primary_file, 10, "restore.pt", "restore.pt"),
    (crashed_runs.torn_primary_folder, 900, "deepspeed_restore", "deepspeed_restore"),
    (crashed_runs.unfinished_swap, 20, "restore.pt", "restore.pt"),
    (crashed_runs.torn_last, 3, "last.ckpt", "last.ckpt"),
]
each_crash = pytest.mark.parametrize(("crash", "step", "name", "aside"), CRASHES, ids=[c[0].__name__ for c in CRASHES])


def restore(run, *flags, code=0):
    return ckpt("restore", run, "--json", *flags).expect(code).json


def apply(run):
    return operation.restore(Location(str(run)), operation.RestoreOptions(apply=True))


def contents(folder):
    return Counter(content for content in snapshot(folder).values() if content)


@each_crash
def test_apply_repairs_loses_nothing_and_may_run_twice(tmp_path, crash, step, name, aside):
    run = crash(tmp_path)
    before = contents(run)
    planned = restore(run)["actions"]
    assert restore(run, "--apply")["actions"] == [{**each, "done": True} for each in planned]
    assert not before - contents(run)
    assert os.listdir(run / ".ckpt-set-aside") == [aside]
    repaired = snapshot(run)
    again = restore(run, "--apply")
    assert (again["path"], again["global_steps"], again["actions"]) == (str(run / name), step, [])
    assert snapshot(run) == repaired


@each_crash
def test_apply_may_be_killed_at_every_file_operation(tmp_path, crash, step, name, aside):
    crashed = crash(tmp_path)
    before = contents(crashed)
    for number in itertools.count():
        run = Path(shutil.copytree(crashed, tmp_path / str(number)))
        was_killed = killed_at(number, lambda run=run: apply(run))
        assert not before - contents(run)
        choice = apply(run).choice
        assert (choice.save.step, choice.level) == (step, "full")
        again = apply(run)
        assert (again.path, again.actions) == (str(run / name), [])
        assert not before - contents(run)
        assert not list(run.glob(".*partial"))
        if not was_killed:
            break
    assert number > 8


def test_what_is_already_set_aside_is_not_overwritten(tmp_path):
    run = torn_trainer(tmp_path)
    shutil.copytree(run / "checkpoint-4", run / ".ckpt-set-aside" / "checkpoint-4")
    restore(run, "--apply")
    assert sorted(os.listdir(run / ".ckpt-set-aside")) == ["checkpoint-4", "checkpoint-4.2"]


def test_a_tag_left_by_an_interrupted_swap_gets_its_name_back(tmp_path):
    run = tags(tmp_path)
    (run / "global_step10").rename(run / "global_step10.old")
    found = restore(run, "--apply")
    assert (found["tag"], found["load_checkpoint"]["tag"]) == ("global_step10", "global_step10")
    assert sorted(os.listdir(run)) == ["global_step10", "global_step9", "latest"]


def test_a_latest_that_deepspeed_would_misread_is_rewritten(tmp_path):
    run = tags(tmp_path)
    (run / "latest").write_bytes(b"global_step10\r\n")
    assert restore(run, "--apply")["actions"] == []
    (run / "latest").write_bytes(b"\xef\xbb\xbfglobal_step10")
    restore(run, "--apply")
    assert (run / "latest").read_bytes() == b"global_step10"


def test_rewinding_trainer_to_a_named_checkpoint_sets_the_later_ones_aside(tmp_path):
    run = copy_of("hf-llama-z2", tmp_path)
    restore(run, "--tag", "checkpoint-2", "--apply")
    assert sorted(os.listdir(run)) == [".ckpt-set-aside", "checkpoint-2"]
    assert restore(run / ".ckpt-set-aside" / "checkpoint-4")["level"] == "full"


def test_what_appears_in_the_place_to_set_aside_is_not_replaced(tmp_path, monkeypatch):
    run = torn_tag(tmp_path)
    latest, theirs = (run / "latest").read_bytes(), run / ".ckpt-set-aside" / "latest"
    at_operation(monkeypatch, 0, lambda: theirs.parent.mkdir() or theirs.write_text("theirs"), ["fsync"])
    assert restore(run, "--apply", code=2)["error"]["kind"] == "exists"
    assert (theirs.read_text(), (run / "latest").read_bytes()) == ("theirs", latest)


def assert_left_alone(run):
    before = snapshot(run)
    assert restore(run, "--apply", code=2)["error"]["kind"] == "would-lose"
    assert snapshot(run) == before


def test_a_tag_called_latest_is_not_set_aside_for_its_own_pointer(tmp_path):
    run = tags(tmp_path)
    (run / "latest").unlink()
    (run / "global_step10").rename(run / "latest")
    assert_left_alone(run)


def test_a_link_called_latest_does_not_become_a_file_that_names_itself(tmp_path):
    run = tags(tmp_path)
    (run / "latest").unlink()
    (run / "latest").symlink_to("global_step10")
    assert_left_alone(run)
    restore(run, "--apply", "--tag", "global_step10")
    assert (run / "latest").read_text() == "global_step10"
    assert restore(run)["path"] == str(run / "global_step10")


@pytest.mark.parametrize("is_passed_through", [False, True])
def test_what_the_chosen_checkpoint_links_to_is_not_set_aside(is_passed_through, tmp_path):
    chosen, torn = (trainer_checkpoint(tmp_path / "run" / f"checkpoint-{step}", step) for step in (10, 20))
    (torn / "trainer_state.json").unlink()
    (torn / "config.json").write_text("{}")
    (chosen / "config.json").symlink_to("../checkpoint-20/config.json")
    if is_passed_through:
        torn.symlink_to(torn.rename(tmp_path / "elsewhere"))
    assert_left_alone(chosen.parent)
    restore(chosen.parent, "--to", tmp_path / "copy")
    assert snapshot(tmp_path / "copy") == snapshot(chosen)


def test_a_growing_save_is_left_alone_and_a_recent_one_is_not(tmp_path, monkeypatch, looks_apart_s):
    monkeypatch.setattr(in_progress, "LOOKS_APART_S", looks_apart_s)
    run, stop = torn_trainer(tmp_path), threading.Event()

    def keep_writing():
        while not stop.wait(0.3):
            with open(run / "checkpoint-4" / "global_step4" / SHARD, "ab") as file:
                file.write(b"more")

    writer = threading.Thread(target=keep_writing)
    writer.start()
    try:
        assert restore(run, "--apply", code=2)["error"]["kind"] == "still-growing"
    finally:
        stop.set()
        writer.join()
    assert sorted(os.listdir(run)) == ["checkpoint-2", "checkpoint-4"]
    restore(run, "--apply")
    assert sorted(os.listdir(run)) == [".ckpt-set-aside", "checkpoint-2"]


@pytest.mark.parametrize(
    "case",
    ["hf-lora-z3", "hf-accelerate-z3", "lightning-z3", "z3-bf16-w2-nvme", "universal-z2-bf16-w3", "dcp-fsdp2-w2"],
)
def test_to_writes_the_same_bytes(tmp_path, case):
    found = restore(corpus.source(case), "--to", tmp_path / "out", "--no-fsync")
    assert snapshot(Path(found["path"])) == snapshot(Path(found["source"]))
    again = restore(tmp_path / "out")
    assert (again["level"], again["tag"], again["actions"]) == ("full", found["tag"], [])


@pytest.mark.parametrize("resize", [[], ["--world-size", "3"]])
@pytest.mark.parametrize("kind", ["crc-mismatch", "non-finite"])
def test_to_falls_back_on_damage_that_only_the_data_shows(tmp_path, kind, resize):
    run = tags(tmp_path)
    shard = run / "global_step10" / SHARD
    if kind == "crc-mismatch":
        flip_master_bit(shard)
    else:
        edit(shard, lambda saved: saved["optimizer_state_dict"]["single_partition_of_fp32_groups"][0].data[9].div_(0))
    before = snapshot(run)
    found = restore(run, "--to", tmp_path / "out", *resize)
    assert (found["path"], found["world_size"]) == (f"{tmp_path}/out/global_step9", 3 if resize else 2)
    assert found["skipped"][0]["problems"][0]["kind"] == kind
    assert sorted(os.listdir(tmp_path / "out")) == ["global_step9", "latest"]
    assert (sorted(os.listdir(tmp_path)), snapshot(run)) == (["out", "run"], before)
    ckpt("diff-state", run / "global_step9", tmp_path / "out").expect(0)


def test_to_reads_a_healthy_checkpoint_once(tmp_path, monkeypatch):
    run, read = files(tmp_path), []
    torch.save({**crashed_runs.state(1), "model": {"weight": torch.ones(1 << 20)}}, run / "restore.pt")
    real = File.read_into
    monkeypatch.setattr(File, "read_into", lambda *args: (read.append(len(args[2])), real(*args))[1])
    restore(run, "--to", tmp_path / "out")
    assert 1 <= sum(read) / (run / "restore.pt").stat().st_size < 1.05


def test_to_copies_values_that_are_rightly_infinite(tmp_path):
    run = files(tmp_path)
    torch.save({**crashed_runs.state(1), "best_loss": torch.tensor(float("inf"))}, run / "restore_backup.pt")
    assert restore(run, "--to", tmp_path / "out")["path"] == f"{tmp_path}/out/restore.pt"
    assert (tmp_path / "out" / "restore.pt").read_bytes() == (run / "restore_backup.pt").read_bytes()


def test_to_leaves_damage_behind_and_replaces_nothing_unasked(tmp_path):
    run, out = torn_tag(tmp_path), tmp_path / "out"
    shutil.rmtree(run / "global_step9")
    assert restore(run, "--to", out, "--world-size", "3", code=2)["error"]["kind"] == "damaged-copy"
    assert restore(run, "--to", out)["level"] == "weights"
    assert os.listdir(out / "global_step10") == [MODEL_FILE]
    assert restore(run, "--to", out, code=2)["error"]["kind"] == "exists"
    assert restore(run, "--to", run, "--force", code=2)["error"]["kind"] == "output-is-input"
    cut(out / "global_step10" / MODEL_FILE)
    restore(run, "--to", out, "--force")
    assert restore(out)["level"] == "weights"


def test_megatron_bridge_is_not_sent_to_a_step_that_was_set_aside(tmp_path):
    run = copy_of("trainers/megatron-dist", tmp_path)
    torch.save({"step": torch.tensor(2)}, run / "latest_train_state.pt")
    assert restore(run)["actions"] == []
    cut(next((run / "iter_0000002").glob("*.distcp")))
    assert restore(run, "--apply")["global_steps"] == 1
    assert (run / "latest_checkpointed_iteration.txt").read_text() == "1"
    assert (run / ".ckpt-set-aside" / "latest_train_state.pt").exists()
    assert not (run / "latest_train_state.pt").exists()
