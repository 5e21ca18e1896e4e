"""Which checkpoint `ckpt restore` picks, at what level, and what it says of the others."""

import json
import shutil

import fsspec
import pytest
import torch
from safetensors.torch import save_file

from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.deepspeed.read.records import Shard
from ckpt_cli.core.operations import restore as operation
from support import corpus
from support.cli import ckpt
from support.corpus import copy_of, edit, entry_offset, flip_bit, flip_master_bit, snapshot
from support.crashed_runs import MODEL_FILE, SHARD, cut, files, primary_and_backup_folders, state, tags, torn_tag


def restore(run, *flags, code=0):
    return ckpt("restore", run, "--json", *flags).expect(code).json


def flip_moment_bit(shard):
    key = Shard.read(Location(str(shard))).states[0]["exp_avg"].storage.key
    flip_bit(shard, entry_offset(shard, f"data/{key}"))


def poison(tag):
    edit(tag / SHARD, lambda saved: saved["optimizer_state_dict"]["single_partition_of_fp32_groups"][0].data[0].div_(0))
    edit(tag / MODEL_FILE, lambda saved: next(iter(saved["module"].values())).fill_(float("nan")))


@pytest.mark.parametrize("case", corpus.cases())
def test_a_healthy_checkpoint_resumes_in_full_and_needs_nothing(case):
    found = operation.restore(Location(str(corpus.source(case))), operation.RestoreOptions())
    assert (found.choice.level, found.actions, found.warnings) == ("full", [], [])
    assert not any(each.damaged for each in found.choice.skipped)
    if corpus.facts(case)["deepspeed"]:
        assert found.global_steps == corpus.facts(case)["global_steps"]


def test_the_json_fields(tmp_path):
    run = torn_tag(tmp_path)
    found = restore(run)
    reason, problems = found["skipped"][0].pop("reason"), found["skipped"][0].pop("problems")
    assert reason.startswith(f"{SHARD}: is truncated")
    assert reason.endswith("it could still resume at level `weights`, with --tag global_step10")
    assert [set(each) for each in problems] == [{"kind", "path", "message", "hint", "tensors"}]
    kept = f"{run}/.ckpt-set-aside/latest"
    assert found == {
        "schema_version": 2,
        "path": f"{run}/global_step9",
        "source": f"{run}/global_step9",
        "tag": "global_step9",
        "global_steps": 9,
        "level": "full",
        "world_size": 2,
        "zero_stage": 2,
        "load_checkpoint": {
            "load_dir": str(run),
            "tag": "global_step9",
            "load_module_strict": True,
            "load_optimizer_states": True,
            "load_lr_scheduler_states": False,
            "load_module_only": False,
        },
        "skipped": [
            {
                "path": f"{run}/global_step10",
                "tag": "global_step10",
                "global_steps": 10,
                "level": "weights",
                "damaged": True,
            }
        ],
        "actions": [
            {
                "kind": "repoint",
                "path": f"{run}/latest",
                "to": kept,
                "tag": "global_step9",
                "description": f"point {run}/latest at global_step9, keeping the old one as {kept}",
                "done": False,
            }
        ],
        "args": None,
        "unchecked": [],
        "notes": [],
        "warnings": [],
    }


def test_by_default_it_changes_nothing_and_says_what_it_would_do(tmp_path):
    run = torn_tag(tmp_path)
    before = snapshot(run)
    out = ckpt("restore", run).expect(0).out
    for words in (f"Resume from {run}/global_step9", "is truncated", "--apply would", "tag='global_step9'"):
        assert words in out
    printed = ckpt("restore", run, "--print-path").expect(0)
    assert printed.out == f"{run}/global_step9\n"
    assert "is truncated" in printed.err
    assert snapshot(run) == before


def test_an_intact_latest_is_kept_and_a_newer_tag_is_mentioned():
    run = corpus.source("z2-bf16-w2-three-tags")
    found = restore(run)
    assert (found["tag"], found["actions"]) == ("global_step10", [])
    assert [(each["tag"], each["damaged"]) for each in found["skipped"]] == [("best", False)]
    assert restore(run, "--tag", "best")["global_steps"] == 11
    assert restore(run / "global_step9" / SHARD)["tag"] == "global_step9"
    assert restore(run, "--tag", "other", code=2)["error"]["kind"] == "no-such-tag"


@pytest.mark.parametrize("latest", [None, "", "global_step99", "../elsewhere"])
def test_without_a_good_latest_the_highest_step_wins_whatever_its_name(tmp_path, latest):
    run = copy_of("z2-bf16-w2-three-tags", tmp_path)
    (run / "latest").unlink() if latest is None else (run / "latest").write_text(latest)
    found = restore(run)
    assert (found["tag"], [each["kind"] for each in found["actions"]]) == ("best", ["repoint"])
    assert len(found["skipped"]) == (latest is not None)


DAMAGE = {
    "lost shard": (lambda tag: (tag / SHARD).unlink(), "missing-rank", "weights"),
    "flipped master": (lambda tag: flip_master_bit(tag / SHARD), "crc-mismatch", "weights"),
    "flipped moment": (lambda tag: flip_moment_bit(tag / SHARD), "crc-mismatch", "no-optimizer"),
    "torn model file": (lambda tag: cut(tag / MODEL_FILE), "truncated", None),
    "diverged": (poison, "non-finite", None),
    "emptied": (lambda tag: [path.unlink() for path in tag.iterdir()], "empty-tag", None),
    "old shards": (
        lambda tag: [shutil.copy(path, tag) for path in (tag.parent / "global_step9").glob("*optim*")],
        "mixed-steps",
        "weights",
    ),
}


@pytest.mark.parametrize(("damage", "kind", "level"), DAMAGE.values(), ids=DAMAGE)
def test_a_full_older_tag_beats_a_damaged_one_which_is_used_only_when_alone(tmp_path, damage, kind, level):
    run = tags(tmp_path)
    damage(run / "global_step10")
    found = restore(run)
    (skipped,) = found["skipped"]
    assert (found["tag"], found["level"]) == ("global_step9", "full")
    assert (skipped["problems"][0]["kind"], skipped["level"]) == (kind, level)

    shutil.rmtree(run / "global_step9")
    if level is None:
        assert ckpt("restore", run, "--json").expect(2).kinds("error")[:2] == ["nothing-usable", kind]
        assert ckpt("restore", run, "--print-path").expect(2).out == ""
    else:
        found = restore(run)
        assert (found["level"], found["warnings"][-1]["kind"]) == (level, "degraded")
        assert found["load_checkpoint"]["load_module_only"] == (level == "weights")
        assert not found["load_checkpoint"]["load_optimizer_states"]


@pytest.mark.parametrize("lost", [SHARD, "zero_pp_rank_1_mp_rank_00_model_states.pt"])
def test_at_stage_3_a_lost_file_leaves_nothing_that_deepspeed_loads(tmp_path, lost):
    run = copy_of("z3-bf16-w2-resume", tmp_path)
    corpus.only(run, lost).unlink()
    assert ckpt("restore", run, "--json").expect(2).kinds("error") == ["nothing-usable", "missing-rank"]


@pytest.mark.parametrize(
    ("damage", "level"),
    [
        (lambda folder: (folder / "trainer_state.json").unlink(), "weights"),
        (lambda folder: cut(folder / "trainer_state.json"), "weights"),
        (lambda folder: cut(folder / "rng_state_1.pth"), "weights"),
        (lambda folder: shutil.rmtree(folder / "global_step4"), "weights"),
        (lambda folder: (folder / "scheduler.pt").unlink(), "no-scheduler"),
        (
            lambda folder: flip_bit(folder / "scheduler.pt", entry_offset(folder / "scheduler.pt", "data.pkl")),
            "no-scheduler",
        ),
        (lambda folder: cut(folder / "model.safetensors"), "full"),
        (lambda folder: [shutil.rmtree(folder), folder.mkdir()], None),
    ],
)
def test_every_file_of_a_trainer_checkpoint_counts(tmp_path, damage, level):
    run = copy_of("hf-llama-z2", tmp_path)
    damage(run / "checkpoint-4")
    found = restore(run)
    assert (found["path"], found["tag"], found["global_steps"]) == (f"{run}/checkpoint-2", "global_step2", 2)
    assert [(each["level"], each["damaged"]) for each in found["skipped"]] == [(level, True)]
    assert [each["kind"] for each in found["actions"]] == ["set-aside"]


@pytest.mark.parametrize(
    ("steps", "torn", "wanted"),
    [
        ({"restore.pt": 20, "restore_backup.pt": 10}, None, "restore.pt"),
        ({"restore.pt": 20, "restore_backup.pt": 10}, "restore.pt", "restore_backup.pt"),
        ({"restore.pt": 10, "restore_backup.pt": 20}, None, "restore_backup.pt"),
        ({"restore_backup.pt": 10}, None, "restore_backup.pt"),
        ({"a.pt": 10, "a.pt.tmp": 20}, None, "a.pt.tmp"),
        ({"a.pt": 10, "a.pt.tmp": 20}, "a.pt.tmp", "a.pt"),
        ({"a.pt": 10, "a.pt.tmp": 10, "a.pt.old": 10}, None, "a.pt"),
        ({"a.pt.old": 10, "a.pt.tmp": 20}, None, "a.pt.tmp"),
        ({"a.pt.old": 10, "a.pt.tmp": 20}, "a.pt.tmp", "a.pt.old"),
        ({"e9.ckpt": 9, "e10.ckpt": 10, "last.ckpt": 11, "export.pt": 99}, "last.ckpt", "e10.ckpt"),
    ],
)
def test_backups_and_the_leftovers_of_atomic_saves(tmp_path, steps, torn, wanted):
    run = files(tmp_path, **steps)
    if torn:
        cut(run / torn)
    found = restore(run)
    assert (found["path"], found["global_steps"], found["level"]) == (str(run / wanted), steps[wanted], "full")
    assert [each["path"] for each in found["skipped"] if each["damaged"]] == ([str(run / torn)] if torn else [])


def test_a_checkpoint_may_be_named_though_only_its_leftovers_exist(tmp_path):
    run = files(tmp_path, **{"a.pt.old": 10, "b.pt": 20})
    assert restore(run / "a.pt")["path"] == f"{run}/a.pt.old"
    assert restore(run / "c.pt", code=2)["error"]["kind"] == "not-found"


def test_the_step_of_a_backup_folder_is_that_of_its_restore_ckpt(tmp_path):
    run = primary_and_backup_folders(tmp_path)
    assert restore(run)["global_steps"] == 1000
    # An older tag in the primary does not belong with the primary's restore_ckpt.pt.
    shutil.copytree(run / "deepspeed_restore_backup" / "global_step9", run / "deepspeed_restore" / "global_step9")
    cut(run / "deepspeed_restore" / "global_step10" / SHARD)
    found = restore(run)
    assert (found["path"], found["global_steps"]) == (f"{run}/deepspeed_restore_backup", 900)


def test_plain_files_say_what_they_hold(tmp_path):
    run = files(tmp_path)
    assert restore(run, code=2)["error"]["kind"] == "no-checkpoint"
    save_file(state(1)["model"], run / "model.safetensors")
    found = restore(run)
    assert (found["level"], found["unchecked"]) == ("weights", [f"{run}/model.safetensors"])
    assert "not checkable" in ckpt("restore", run).out
    both = {"generator": state(1)["model"], "critic": state(2)["model"], "opt_g": state(1)["optimizer"], "step": 7}
    torch.save(both, run / "gan.pt")
    assert restore(run)["path"] == f"{run}/gan.pt"
    both["critic"]["bias"][0] = float("inf")
    torch.save(both, run / "gan.pt")
    assert "critic.bias" in restore(run)["skipped"][0]["reason"]


def test_a_scheduler_that_moved_into_the_engine_is_not_a_lost_file(tmp_path):
    run = copy_of("hf-llama-z2", tmp_path)
    (run / "checkpoint-4" / "scheduler.pt").unlink()
    edit(run / "checkpoint-4" / "global_step4" / MODEL_FILE, lambda saved: saved.update(lr_scheduler={"last": 4}))
    found = restore(run)
    assert (found["global_steps"], found["level"], found["actions"]) == (4, "full", [])


def test_separate_runs_are_never_mixed(tmp_path):
    for name in ("a", "b"):
        shutil.copytree(corpus.source("z2-bf16-w2-resume"), tmp_path / name)
    assert restore(tmp_path, code=2)["error"]["kind"] == "ambiguous-path"
    (tmp_path / "b").rename(tmp_path / "a.old")
    corpus.only(tmp_path / "a", MODEL_FILE).unlink()
    assert restore(tmp_path / "a", code=2)["error"]["kind"] == "nothing-usable"


def test_one_nodes_share_of_a_tag_is_not_damage(tmp_path):
    run = copy_of("z2-bf16-w2-resume", tmp_path)
    shard = corpus.only(run, SHARD)
    edit(
        shard.parent / MODEL_FILE, lambda saved: saved["ds_config"].update(checkpoint={"use_node_local_storage": True})
    )
    other = tmp_path / "node1" / shard.parent.name
    other.mkdir(parents=True)
    shard.rename(other / SHARD)
    assert ckpt("restore", run, "--json").expect(2).kinds("error") == ["nothing-usable", "node-local"]
    restore(run, "--also", other.parent, "--to", tmp_path / "out")
    assert restore(tmp_path / "out")["level"] == "full"


def test_a_model_with_other_keys_or_shapes_gives_the_partial_level(tmp_path):
    case, model = "z2-bf16-w2-resume", tmp_path / "model.safetensors"
    weights = corpus.expected(case)
    save_file(weights, model)
    assert restore(corpus.source(case), "--model", model)["level"] == "full"
    save_file({**weights, "new_head.weight": torch.ones(2, 3)}, model)
    found = restore(corpus.source(case), "--model", model)
    assert (found["level"], found["load_checkpoint"]["load_module_strict"]) == ("partial", False)
    save_file({**weights, next(iter(weights)): torch.ones(2, 3, 4)}, model)
    found = restore(corpus.source(case), "--model", model)
    assert (found["level"], found["load_checkpoint"]) == ("partial", None)
    save_file({"other": torch.ones(1)}, model)
    assert restore(corpus.source(case), "--model", model, code=2)["error"]["kind"] == "nothing-usable"


def test_arguments_with_other_keys_exit_1_and_stop_apply(tmp_path):
    run, new = torn_tag(tmp_path), tmp_path / "new.yaml"
    (run / "log").mkdir()
    (run / "log" / "args.json").write_text(json.dumps({"lr": 0.001, "depth": 2, "rank": 0}))
    new.write_text("lr: 1e-3\ndepth: 3\nrank: 0\n")
    assert restore(run, "--args", new)["args"] == {
        "saved_in": f"{run}/log/args.json",
        "same_keys": True,
        "only_in_saved": [],
        "only_in_new": [],
        "changed": [{"name": "depth", "saved": 2, "new": 3}],
    }
    assert "depth" in ckpt("restore", run, "--args", new).expect(0).out
    new.write_text("lr: 1e-3\ndepth: 2\nwidth: 4\n")
    before = snapshot(tmp_path)
    for flags in (["--apply"], ["--to", tmp_path / "out"]):
        found = restore(run, "--args", new, *flags, code=1)["args"]
        assert (found["only_in_saved"], found["only_in_new"]) == (["rank"], ["width"])
    assert snapshot(tmp_path) == before
    restore(run, "--args", new, "--ignore-arg", "rank", "--ignore-arg", "wid*")


def test_arguments_are_found_where_each_framework_saves_them(tmp_path):
    run = corpus.CORPUS / "hf-llama-z2" / "ckpt"
    assert restore(run, "--args", run / "checkpoint-2" / "training_args.bin")["args"]["changed"] == []
    (tmp_path / "new.json").write_text('{"lr": 0.5}')
    found = restore(corpus.source("lightning-z2-plain"), "--args", tmp_path / "new.json", code=1)["args"]
    assert found["changed"] == [{"name": "lr", "saved": 0.01, "new": 0.5}]
    found = restore(files(tmp_path, **{"restore.pt": 1}), "--args", tmp_path / "new.json", code=2)
    assert found["error"]["kind"] == "no-saved-arguments"


def test_a_url_can_be_read_and_copied_but_not_repaired(tmp_path):
    run, url = torn_tag(tmp_path), f"memory://{tmp_path.name}/run"
    store = fsspec.filesystem("memory")
    store.put(str(run), url, recursive=True)
    try:
        printed = ckpt("restore", url, "--print-path").expect(0).out.strip()
        assert restore(printed)["tag"] == "global_step9"
        assert restore(url, "--apply", code=2)["error"]["kind"] == "remote-apply"
        restore(url, "--to", tmp_path / "out")
    finally:
        store.rm(url, recursive=True)
    assert snapshot(tmp_path / "out" / "global_step9") == snapshot(run / "global_step9")


@pytest.mark.parametrize(
    "flags",
    [
        *(["--apply", "--to", "out"], ["--world-size", "2"], ["--fix-progress"], ["--print-path"]),
        *(["--no-round-robin"], ["--ignore-arg", "lr"], ["--force"], ["--at-least", "most"], ["--accept", "io"]),
    ],
)
def test_flags_that_do_not_go_together(flags):
    assert restore(corpus.source("z2-bf16-w2-resume"), *flags, code=2)["error"]["kind"] == "usage"


@pytest.mark.parametrize(
    ("case", "call"),
    [
        ("hf-llama-z3", "trainer.train(resume_from_checkpoint="),
        ("hf-accelerate-z3", "accelerator.load_state("),
        ("lightning-z2", "trainer.fit(model, ckpt_path="),
    ],
)
def test_a_frameworks_run_is_given_its_own_call(case, call):
    run = corpus.source(case)
    assert f"{call}{restore(run)['path']!r})" in ckpt("restore", run).expect(0).out
