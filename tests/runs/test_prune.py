"""`ckpt prune`: what it keeps, what a slimmed checkpoint still does, and that nothing is ever lost."""

import os
import pickle
import shutil
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpt_cli
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts import slimmed
from ckpt_cli.core.operations.prune import apply
from ckpt_cli.core.runs import in_progress
from ckpt_cli.core.runs.apply import run_transaction
from support import corpus, resized_runs, whole_runs
from support.cli import ckpt, ckpt_process
from support.crashed_runs import SHARD, cut
from support.faults import disk_full_at, killed_at
from support.pruning import ONE, actions, prune, weights
from support.ranks import run_ranks
from support.resizing import table
from support.small_models import Net
from support.whole_runs import twice


@pytest.fixture(autouse=True)
def quick_looks(monkeypatch):
    monkeypatch.setattr(in_progress, "LOOKS_APART_S", 0.05)


def nbytes(run):
    return sum(path.stat().st_size for path in run.rglob("*") if path.is_file())


def test_the_plan_changes_nothing_and_promises_what_is_freed(tmp_path):
    run = whole_runs.tags(tmp_path)
    before, size = corpus.snapshot(run), nbytes(run)
    plan = prune(run, "--keep-last", 2)
    assert (actions(plan), corpus.snapshot(run)) == (["slim", "slim", "keep", "keep"], before)
    assert prune(run, "--keep-last", 2, "--apply")["freed_bytes"] == plan["freed_bytes"] == size - nbytes(run)
    assert actions(prune(run, "--keep-last", 2, "--apply")) == ["keep"] * 4


@pytest.mark.parametrize(
    "case",
    [
        *("z2-bf16-w2-extra-state", "z3-bf16-w4-frozen-tied", "z3-bf16-w2-left-out", "z3-bf16-w3-buffers"),
        *("hf-lora-z3", "lightning-1.9-z2", "pipe-z1-bf16-w4-pp2-dp2", "moe-z1-bf16-w2-ep2", "tp-z1-bf16-w2-tp2"),
        *("cuda-fp16-z0-fused", "universal-z2-bf16-w3", "dcp-fsdp2-w3-nested"),
    ],
)
def test_a_slimmed_checkpoint_converts_to_the_same_bytes(case, tmp_path):
    run = twice(case, tmp_path)
    convert = ("convert-zero", run, "--tag", "checkpoint-1", "--allow-missing", "--json")
    before = ckpt(*convert, tmp_path / "a.pt").expect(0)
    assert actions(prune(run, *ONE)) == ["slim", "keep"]
    assert ckpt(*convert, tmp_path / "b.pt").expect(0).kinds("warnings") == before.kinds("warnings")
    assert (tmp_path / "a.pt").read_bytes() == (tmp_path / "b.pt").read_bytes()
    found = ckpt("inspect", run, "--tag", "checkpoint-1", "--verify", "--json").expect(0).json
    assert ([tag["state"] for tag in found["tags"]], found["layout"]) == (["weights-only", "resumable"], "slimmed")
    assert ckpt("restore", run, "--tag", "checkpoint-1", "--json").expect(0).json["level"] == "weights"


@pytest.mark.parametrize("make", [whole_runs.tags, whole_runs.trainer, whole_runs.lightning])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_every_command_takes_it_and_its_checksum_means_something(make, dtype, tmp_path):
    run = make(tmp_path)
    older = sorted(path for path in run.iterdir() if path.name != "latest")[1]
    ckpt("convert-zero", older, tmp_path / "exact.safetensors", "--dtype", dtype).expect(0)
    prune(run, *ONE, "--dtype", dtype)
    tag = ("--tag", older.name)
    ckpt("convert-zero", run, tmp_path / "out.safetensors", *tag, "--dtype", dtype, "--strict").expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), load_file(tmp_path / "exact.safetensors"))
    ckpt("diff-state", run, tmp_path / "exact.safetensors", "--tag-a", older.name, "--allow-rounding").expect(0)
    ckpt("load-mismatch", run, tmp_path / "exact.safetensors", *tag).expect(0)
    restored = ckpt("restore", run, *tag, "--to", tmp_path / "copy", "--json").expect(0).json
    assert (restored["level"], restored["load_checkpoint"], restored["unchecked"]) == ("weights", None, [])
    assert weights(restored["path"]) == weights(older)
    assert ckpt("restore", run, "--json").expect(0).json["level"] == "full"
    assert ckpt("inspect", run, *tag, "--verify", "--json").expect(0).json["verify"]["not_checkable"] == []
    piece = next(iter(ckpt_cli.open_checkpoint(older).tensors.values())).data
    corpus.flip_bit(piece.blob.file.location.path, piece.blob.start() + piece.offset, 0)
    assert ckpt("inspect", run, *tag, "--verify", "--json").expect(1).kinds("problems") == ["crc-mismatch"]


def test_restore_points_no_trainer_at_a_slimmed_checkpoint(tmp_path):
    run = whole_runs.tags(tmp_path, (1, 2))
    prune(run, *ONE)
    before = corpus.snapshot(run)
    assert ckpt("restore", run, "--tag", "global_step1", "--json").expect(0).json["actions"] == []
    assert ckpt("restore", run, "--tag", "global_step1", "--apply", "--json").expect(2).kinds("error") == ["slimmed"]
    assert corpus.snapshot(run) == before


def test_plain_files_still_open_in_their_own_libraries(tmp_path):
    run = whole_runs.lightning(tmp_path / "lightning")
    before = torch.load(run / "step=20.ckpt")
    prune(run, *ONE, "--dtype", "bf16")
    after = torch.load(run / "step=20.ckpt")
    assert before.keys() - after.keys() == {"optimizer_states"}
    corpus.assert_same_bits(after["ema"], before["ema"])
    rounded = {name: each.bfloat16() if each.ndim > 1 else each for name, each in before["state_dict"].items()}
    corpus.assert_same_bits(after["state_dict"], rounded)
    notes = ckpt("convert-zero", run / "step=20.ckpt", tmp_path / "out.pt", "--json").expect(0).json["notes"]
    assert "step=20.ckpt was rounded to bfloat16 when it was slimmed." in notes
    Net(tied=True).load_state_dict(after["state_dict"])

    run = whole_runs.trainer(tmp_path / "trainer")
    before = set(os.listdir(run / "checkpoint-10"))
    prune(run, *ONE)
    assert before ^ set(os.listdir(run / "checkpoint-10")) == {"optimizer.pt"}
    assert load_file(run / "checkpoint-10" / "model.safetensors")["w.weight"].unique().tolist() == [10]


def test_what_is_always_kept(tmp_path):
    run = whole_runs.trainer(tmp_path, range(10, 90, 10), best=20)
    (run / "release").symlink_to("checkpoint-10")
    found = prune(run, "--keep-last", 1, "--keep-every", 30, "--keep", "checkpoint-50/")["checkpoints"]
    assert {each["step"]: each["reasons"] for each in found if each["action"] == "keep"} == {
        10: ["release links to it"],
        20: ["best"],
        30: ["--keep-every"],
        50: ["--keep"],
        60: ["--keep-every"],
        80: ["newest"],
    }
    assert actions(prune(whole_runs.lightning(tmp_path / "lightning"), *ONE)) == ["keep", "slim", "keep"]
    run = whole_runs.tags(tmp_path / "tags")
    (run / "latest").write_text("global_step2")
    assert actions(prune(run, *ONE, "--delete")) == ["delete", "keep", "delete", "keep"]
    assert sorted(os.listdir(run)) == ["global_step2", "global_step4", "latest"]


@pytest.mark.parametrize("damage", [cut, corpus.flip_master_bit])
@pytest.mark.parametrize("flags", [(), ("--delete",)])
def test_with_the_newest_corrupt_the_last_sound_one_stays_resumable(damage, flags, tmp_path):
    run = whole_runs.tags(tmp_path)
    damage(run / "global_step4" / SHARD)
    report = prune(run, *ONE, *flags)
    assert (actions(report)[2:], len(report["warnings"])) == (["keep", "keep"], 1)
    found = ckpt("restore", run, "--json").expect(0).json
    assert (found["tag"], found["level"]) == ("global_step3", "full")


def test_nothing_is_pruned_when_nothing_whole_verifies(tmp_path):
    run = whole_runs.tags(tmp_path, (1, 2))
    prune(run, *ONE)
    cut(run / "global_step2" / SHARD)
    assert prune(run, *ONE, "--delete", code=2)["error"]["kind"] == "nothing-usable"
    assert (run / "global_step1" / "slimmed_tag.pt").exists()


def test_a_higher_step_of_an_abandoned_run_does_not_outrank_the_live_one(tmp_path):
    run = whole_runs.trainer(tmp_path, (10, 20, 900))
    whole_runs.aged(run / "checkpoint-900", hours=50)
    assert actions(prune(run, *ONE)) == ["slim", "keep", "keep"]


def test_a_final_save_of_weights_and_a_second_name_do_not_count(tmp_path):
    run = whole_runs.lightning(tmp_path, (10, 20, 30, 40), best=40)
    corpus.edit(run / "step=40.ckpt", lambda saved: saved.pop("optimizer_states"))
    shutil.copy(run / "step=30.ckpt", run / "last.ckpt")
    assert actions(prune(run, "--keep-last", 2)) == ["slim", "keep", "keep", "keep", "keep"]


def overflow(tag):
    corpus.edit(tag / SHARD, lambda saved: saved["optimizer_state_dict"]["fp32_flat_groups"][0].data[:1].fill_(1e6))


@pytest.mark.parametrize(
    ("spoil", "kind"),
    [
        (lambda tag: corpus.flip_master_bit(tag / SHARD), "crc-mismatch"),
        (lambda tag: (tag / SHARD).unlink(), "missing-rank"),
        (lambda tag: shutil.copy(tag / SHARD, tag / SHARD.replace("rank_1", "rank_2")), "surplus-files"),
        (overflow, "overflow"),
    ],
)
def test_one_that_cannot_be_exported_exactly_is_left_alone(spoil, kind, tmp_path):
    run = whole_runs.tags(tmp_path, (1, 2, 3))
    spoil(run / "global_step1")
    before = corpus.snapshot(run / "global_step1")
    report = prune(whole_runs.aged(run), *ONE, "--dtype", "fp16", code=1)
    assert (actions(report), report["checkpoints"][0]["reasons"]) == (["leave", "slim", "keep"], [kind])
    assert corpus.snapshot(run / "global_step1") == before


def test_a_disk_that_gives_back_other_bytes_loses_nothing(tmp_path, monkeypatch):
    run = whole_runs.tags(tmp_path, (1, 2))
    before = corpus.snapshot(run)
    monkeypatch.setattr(
        apply.page_cache, "drop_file", lambda path: corpus.flip_bit(path, corpus.entry_offset(path, "data/0"))
    )
    assert actions(prune(run, *ONE, code=1)) == ["leave", "keep"]
    assert corpus.snapshot(run) == before


@pytest.mark.parametrize("flags", [(), ("--delete",)])
def test_unknown_files_links_and_hard_links(flags, tmp_path):
    run = whole_runs.tags(tmp_path, (1, 2, 3, 4, 5))
    (run / "global_step1" / "notes.txt").write_text("mine")
    shutil.move(run / "global_step2", tmp_path / "elsewhere")
    (run / "global_step2").symlink_to(tmp_path / "elsewhere")
    shutil.move(run / "global_step3" / SHARD, tmp_path / SHARD)
    (run / "global_step3" / SHARD).symlink_to(tmp_path / SHARD)
    shutil.copytree(run / "global_step4", tmp_path / "backup", copy_function=os.link)
    outside = {name: content for name, content in corpus.snapshot(tmp_path).items() if not name.startswith("run")}
    report = prune(whole_runs.aged(run), *ONE, *flags, code=1)
    assert actions(report)[:3] == ["delete" if flags else "slim", "leave", "leave"]
    assert report["checkpoints"][3]["freed_bytes"] == 0
    assert (run / "global_step1" / "notes.txt").read_text() == "mine"
    assert not (run / "global_step1" / SHARD).exists()
    assert outside.items() <= corpus.snapshot(tmp_path).items()


@pytest.mark.parametrize(
    "flags", [("--keep-last", 0), ("--keep-last", 1, "--keep-every", 0), ("--keep-last", 1, "--keep", "x"), ()]
)
def test_no_policy_is_a_usage_error(flags, tmp_path):
    run = whole_runs.trainer(tmp_path)
    before = corpus.snapshot(run)
    kind = "no-such-tag" if "--keep" in flags else "usage"
    assert ckpt_process("prune", run, "--apply", *flags, "--json").expect(2).kinds("error") == [kind]
    assert corpus.snapshot(run) == before


def test_it_says_when_there_is_no_room_for_one_checkpoints_weights(tmp_path, monkeypatch):
    run, usage = whole_runs.tags(tmp_path), shutil.disk_usage(tmp_path)
    needed = prune(run, "--keep-last", 1)["needed_bytes"]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=needed - 1))
    assert prune(run, *ONE, code=2)["error"]["kind"] == "disk-full"
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=needed))
    assert actions(prune(run, *ONE)) == ["slim", "slim", "slim", "keep"]


def test_a_second_prune_waits_its_turn(tmp_path):
    run = whole_runs.tags(tmp_path, (1, 2))
    with run_transaction(Location(str(run))):
        assert prune(run, *ONE, code=2)["error"]["kind"] == "target-busy"
    assert (run / "global_step1" / SHARD).exists()


def test_a_checkpoint_that_is_being_written_is_kept(tmp_path):
    run, done = whole_runs.tags(tmp_path, (1, 2, 3)), threading.Event()

    def save_again():
        while not done.wait(0.005):
            (run / "global_step1" / SHARD).touch()

    (run / "global_step1" / SHARD).touch()
    job = threading.Thread(target=save_again)
    job.start()
    try:
        assert actions(prune(run, *ONE)) == ["keep", "slim", "keep"]
    finally:
        done.set()
        job.join()


@pytest.mark.parametrize(("touched", "code"), [("global_step1", 1), ("global_step2", 2)])
def test_a_job_that_saves_meanwhile_stops_the_removal(touched, code, tmp_path, monkeypatch):
    run = whole_runs.tags(tmp_path, (1, 2))
    before, compare = corpus.snapshot(run), apply._require_same
    monkeypatch.setattr(apply, "_require_same", lambda *args: compare(*args) or (run / touched / SHARD).touch())
    prune(run, *ONE, code=code)
    assert corpus.snapshot(run) == before


def test_a_tag_that_is_saved_anew_is_not_hidden_by_its_slimmed_file(tmp_path):
    run, new = whole_runs.tags(tmp_path, (1, 2)), whole_runs.tags(tmp_path / "new", (7,)) / "global_step7"
    prune(run, *ONE)
    shutil.copy(new / SHARD, run / "global_step1")
    result = ckpt("convert-zero", run / "global_step1", tmp_path / "out.pt", "--json")
    assert result.expect(2).kinds("error") == ["missing-model-file", "missing-rank"]
    shutil.copytree(new, run / "global_step1", dirs_exist_ok=True)
    assert table(run / "global_step1") == table(new)


@pytest.mark.parametrize("has_crcs", [True, False])
def test_a_copy_of_a_killed_prune_keeps_its_masters(has_crcs, tmp_path, monkeypatch):
    run = whole_runs.aged(corpus.copy_of("z2-bf16-w2-three-tags", tmp_path))
    masters, model = weights(run / "global_step9"), run / "global_step9" / "mp_rank_00_model_states.pt"
    left = model.read_bytes()
    if not has_crcs:
        monkeypatch.setattr(slimmed, "has_crcs", lambda _: False)
    prune(run, *ONE)
    model.write_bytes(left)  # with a new time, as after `cp -r`
    report = prune(whole_runs.aged(run, hours=1), *ONE, code=0 if has_crcs else 1)
    assert ("leave" in actions(report), model.exists()) == (not has_crcs, not has_crcs)
    model.unlink(missing_ok=True)
    assert weights(run / "global_step9") == masters


def test_what_a_16_bit_model_holds_in_fp32_stays_so(tmp_path):
    run, bias = whole_runs.trainer(tmp_path, (10, 20)), torch.tensor([[7.001, 7.002]])
    for folder in run.iterdir():
        save_file({"w.weight": torch.ones(4, 4).bfloat16(), "router.bias": bias}, folder / "model.safetensors")
        (folder / "config.json").write_text('{"model_type": "own"}')
    prune(whole_runs.aged(run), *ONE, "--dtype", "bf16")
    ckpt("average", run, "--last", 2, "--dtype", "bf16", "-o", tmp_path / "mean").expect(0)
    for folder in (run / "checkpoint-10", tmp_path / "mean"):
        expected = {"w.weight": torch.ones(4, 4).bfloat16(), "router.bias": bias}
        corpus.assert_same_bits(load_file(folder / "model.safetensors"), expected)


@pytest.mark.parametrize("best", ["best.pt", "model_best.pth.tar", "checkpoint_Best.pt"])
def test_a_plain_file_that_is_named_best_stays(best, tmp_path):
    run = whole_runs.plain_files(tmp_path, {best: 100, "ckpt_200.pt": 200, "ckpt_300.pt": 300})
    prune(run, *ONE, "--delete")
    assert sorted(os.listdir(run)) == sorted([best, "ckpt_300.pt"])


def test_two_series_of_files_are_not_one_run(tmp_path):
    run = whole_runs.plain_files(tmp_path, {f"{who}_{step}.pt": step for who in ("ema", "model") for step in (1, 2, 3)})
    before = corpus.snapshot(run)
    for words in (
        ("prune", run, *ONE, "--delete"),
        ("average", run, "--last", 2, "-o", tmp_path / "mean.pt"),
        ("convert-zero", run, tmp_path / "{step}.pt", "--all-tags"),
    ):
        assert ckpt(*words, "--json").expect(2).kinds("error") == ["several-runs"]
    assert corpus.snapshot(run) == before


def test_a_later_format_is_refused(tmp_path):
    run = whole_runs.tags(tmp_path, (1, 2))
    prune(run, *ONE)
    path = run / "global_step1" / "slimmed_tag.pt"
    corpus.rezip(
        path, {"data.pkl": pickle.dumps({"another": "form"}, 2), "ckpt_metadata.json": '{"ckpt_slimmed": "2"}'}
    )
    assert ckpt("inspect", path.parent, "--json").expect(2).kinds("error") == ["newer-format"]


@pytest.mark.parametrize("interrupted_at", [killed_at, disk_full_at])
@pytest.mark.parametrize(
    ("make", "flags"),
    [
        (lambda folder: twice("hf-llama-z3", folder), ()),
        (lambda folder: twice("hf-llama-z3", folder), ("--delete",)),
        (lambda folder: whole_runs.trainer(folder, (10, 20)), ()),
    ],
)
def test_interruption_at_every_file_operation(make, flags, interrupted_at, tmp_path):
    start, run = make(tmp_path / "start"), tmp_path / "run"
    older, newest = sorted(path.name for path in start.iterdir())
    held, whole = weights(start / older), corpus.snapshot(start / newest)
    prune(shutil.copytree(start, tmp_path / "clean"), *ONE, *flags)
    for number in range(1000):
        shutil.rmtree(run, ignore_errors=True)
        shutil.copytree(start, run)
        if not interrupted_at(number, "prune", run, *ONE, *flags):
            break
        assert corpus.snapshot(run / newest) == whole
        assert (flags and not (run / older).exists()) or weights(run / older) == held
        prune(run, *ONE, *flags)
        assert corpus.snapshot(run) == corpus.snapshot(tmp_path / "clean"), number
    assert 3 < number < 999


def test_trainer_and_lightning_resume_with_the_same_losses(tmp_path):
    def train(function, *args):
        return run_ranks(function, *args, world_size=1, folder=tmp_path)[0]

    run = {"stage": 3, "output": "trainer", "save_steps": 1}
    (unbroken,) = train(resized_runs.run_trainers, [run])
    shutil.rmtree(tmp_path / "trainer" / "checkpoint-4")
    assert actions(prune(tmp_path / "trainer", *ONE)) == ["slim", "slim", "keep"]
    assert train(resized_runs.run_trainers, [run | {"call": "trainer.train(resume_from_checkpoint=True)"}]) == [
        unbroken
    ]

    unbroken = train(resized_runs.run_lightning, 2, 5, "lightning")
    for epoch in (3, 4):
        shutil.rmtree(tmp_path / "lightning" / f"epoch={epoch}.ckpt")
    assert actions(prune(tmp_path / "lightning", *ONE)) == ["slim", "slim", "keep"]
    path = ckpt_cli.restore(tmp_path / "lightning").path
    assert train(resized_runs.run_lightning, 2, 5, "lightning", path) == {step: unbroken[step] for step in (3, 4)}
