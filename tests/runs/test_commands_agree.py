"""Every command sees the same saves under a path, in the same order and health."""

import os
import shutil
from pathlib import Path

import pytest

from support import corpus, whole_runs
from support.cli import ckpt
from support.crashed_runs import MODEL_FILE, SHARD, cut

UNUSABLE = ["file-names/fast-z0-split", "file-names/fast-z2-split", "trainers/accelerate-flat", "trainers/verl-partial"]
RUNS = [run for run in corpus.CORPUS.rglob("ckpt") if run.is_dir()]
STORED = sorted({str(run.parent.relative_to(corpus.CORPUS)) for run in RUNS}.difference(UNUSABLE))
# That some healthy runs do not record their number of ranks is no matter of which saves there are.
ACCEPT = ("--accept", "world-size-unknown")


@pytest.fixture(autouse=True)
def no_wait_between_looks(monkeypatch):
    monkeypatch.setattr("ckpt_cli.core.runs.in_progress.LOOKS_APART_S", 0)


def answer(*words):
    result = ckpt(*words, "--json")
    assert "a fault in ckpt itself" not in result.err, result.err
    return result.json


def is_in(path, save):
    return Path(path).is_relative_to(save["path"])


def row_of(save, report):
    """A list also has a row for a save's other models, below that of its main one."""
    return next(row for row in report["tags"] if is_in(row["path"], save))


def assert_agreement(run, out):
    """Gives the name, step and state of each save."""
    saves = answer("prune", run, "--keep-last", 99)["checkpoints"]
    listed = answer("inspect", run)
    outputs = answer("convert-zero", run, out / "{tag}.pt", "--all-tags", "--dry-run", *ACCEPT)["outputs"]
    assert [(each["name"], each["step"]) for each in outputs] == [(save["name"], save["step"]) for save in saves]
    converted = answer("convert-zero", run, out / "one.pt", "--dry-run", *ACCEPT)
    assert "error" in converted or converted["source"] == listed["path"]
    if not listed["tags"]:  # one checkpoint by itself is no list
        (save,) = saves
        assert is_in(listed["path"], save)
        assert (listed["problems"], answer("restore", run, *ACCEPT)["global_steps"]) == ([], save["step"])
        return [(save["name"], save["step"], None)]

    rows = [row_of(save, listed) for save in saves]
    assert all(any(is_in(row["path"], save) for save in saves) for row in listed["tags"])
    assert rows == [row for row in listed["tags"] if row in rows]
    assert [row["step"] for row in rows] == [save["step"] for save in saves]
    for save, row, output in zip(saves, rows, outputs, strict=True):
        assert_same_health(run, save, row, output)
    assert_same_newest(run, saves, rows, listed)
    if len(saves) > 1:
        assert_same_inputs(run, saves, outputs, out)
    return [(save["name"], save["step"], row["state"]) for save, row in zip(saves, rows, strict=True)]


def assert_same_health(run, save, row, output):
    alone = answer("inspect", run, "--tag", save["name"])
    assert row_of(save, alone)["state"] == row["state"]
    assert bool(alone["problems"]) == (row["state"] == "damaged")
    assert any("does not verify" in reason for reason in save["reasons"]) == bool(row["problems"])
    restored = answer("restore", run, "--tag", save["name"], *ACCEPT)
    if not row["problems"]:
        has_optimizer = restored["level"] in ("full", "no-scheduler")
        assert (restored["global_steps"], has_optimizer) == (save["step"], row["state"] == "resumable")
    else:
        assert restored.get("level") != "full"
    # A save may be damaged where a conversion does not look, but no conversion finds damage in a sound one.
    found = {problem["kind"] for problem in output["problems"]}
    assert found.isdisjoint({"truncated", "corrupt", "missing-rank", "no-weights"}) or row["state"] == "damaged"


def assert_same_newest(run, saves, rows, listed):
    """A reader takes what the run's pointer names, or else the newest. A resume takes that too, if it is sound."""
    pointed = [save for save in saves if save["name"] == listed["latest"]]
    meant = (pointed or saves)[-1]
    assert is_in(listed["path"], meant)
    sound = [save for save, row in zip(saves, rows, strict=True) if not row["problems"]]
    restored = answer("restore", run, *ACCEPT)
    assert is_in(restored["source"], meant if meant in sound else sound[-1])


def assert_same_inputs(run, saves, outputs, out):
    averaged = answer("average", run, "--last", 2, "--output", out / "mean.pt", "--dry-run", *ACCEPT)
    if "error" in averaged:
        failing = {problem["kind"] for each in outputs[-2:] for problem in each["problems"]}
        assert averaged["error"]["kind"] in failing | ({"not-averageable"} if "lora" in run.parent.name else set())
        return
    assert [each["step"] for each in averaged["inputs"]] == [save["step"] for save in saves[-2:]]
    assert all(is_in(each["path"], save) for each, save in zip(averaged["inputs"], saves[-2:], strict=True))


def has_several_saves(case):
    return sum(each.is_dir() for each in (corpus.CORPUS / case / "ckpt").iterdir()) > 1


@pytest.mark.parametrize(
    "case", [case if has_several_saves(case) else pytest.param(case, marks=pytest.mark.slow) for case in STORED]
)
def test_every_stored_run(case, tmp_path):
    found = assert_agreement(corpus.CORPUS / case / "ckpt", tmp_path)
    assert {state for _, _, state in found} <= {"resumable", "weights-only", None}


@pytest.mark.parametrize("case", UNUSABLE)
def test_a_stored_run_that_cannot_be_read_is_refused_for_one_reason(case, tmp_path):
    run = corpus.CORPUS / case / "ckpt"
    kind = answer("convert-zero", run, tmp_path / "out.pt")["error"]["kind"]
    for words in (("restore", run), ("prune", run, "--keep-last", 1)):
        assert ckpt(*words, "--json").expect(2).kinds("error")[:2] == ["nothing-usable", kind]
    (output,) = answer("convert-zero", run, tmp_path / "{tag}.pt", "--all-tags")["outputs"]
    listed = answer("inspect", run)
    assert [each["problems"][0]["kind"] for each in (output, listed.get("error", listed))] == [kind, kind]


def at_one_time(run):
    """So that no save looks as if it was written after another, or is being written."""
    for path in (run, *run.rglob("*")):
        os.utime(path, (1e9, 1e9))
    return run


def remove(path):
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def stored(case):
    return lambda folder: corpus.copy_of(case, folder)


TAGS, TRAINERS_TAGS, VERL = stored("z2-bf16-w2-three-tags"), stored("hf-llama-z2"), stored("trainers/verl-fsdp2")
DAMAGE = [
    (TAGS, cut, f"global_step10/{SHARD}", "damaged"),
    (TAGS, cut, f"global_step9/{MODEL_FILE}", "damaged"),
    (TAGS, remove, f"global_step9/{SHARD}", "damaged"),
    (TAGS, remove, "global_step10/*optim_states.pt", "weights-only"),
    (TRAINERS_TAGS, cut, f"checkpoint-4/*/{SHARD}", "damaged"),
    (TRAINERS_TAGS, remove, "checkpoint-2/global_step2", "weights-only"),
    (TRAINERS_TAGS, remove, "checkpoint-4/trainer_state.json", "weights-only"),
    (TRAINERS_TAGS, cut, "checkpoint-4/trainer_state.json", "damaged"),
    (whole_runs.trainer, cut, "checkpoint-40/model.safetensors", "damaged"),
    (whole_runs.trainer, cut, "checkpoint-40/optimizer.pt", "damaged"),
    (whole_runs.trainer, cut, "checkpoint-20/optimizer.pt", "damaged"),
    (whole_runs.trainer, remove, "checkpoint-40/optimizer.pt", "weights-only"),
    (whole_runs.trainer, remove, "checkpoint-30/scheduler.pt", "resumable"),
    (whole_runs.lightning, cut, "step=10.ckpt", "damaged"),
    (VERL, cut, "global_step_4/actor/model_*rank_1.pt", "damaged"),
    (VERL, cut, "global_step_4/critic/model_*rank_1.pt", "damaged"),
    (VERL, remove, "global_step_2/actor/optim_*rank_1.pt", "damaged"),
    (VERL, remove, "global_step_4/data.pt", "weights-only"),
    (stored("trainers/megatron-dist"), cut, "iter_0000002/__0_0.distcp", "damaged"),
    (stored("trainers/torchtitan-llama"), remove, "step-2/.metadata", "damaged"),
]


@pytest.mark.parametrize(("make", "harm", "pattern", "state"), DAMAGE)
def test_damaged_runs(make, harm, pattern, state, tmp_path):
    run = make(tmp_path)
    paths = sorted(run.glob(pattern))
    assert paths
    for path in paths:
        harm(path)
    states = {name: each for name, _, each in assert_agreement(at_one_time(run), tmp_path)}
    assert states.pop(pattern.partition("/")[0]) == state
    assert set(states.values()) == {"resumable"}


def test_the_order_is_that_of_the_steps_and_not_of_the_names(tmp_path):
    run = whole_runs.trainer(tmp_path, (10, 20, 30))
    (run / "checkpoint-10").rename(run / "checkpoint-99")
    found = assert_agreement(at_one_time(run), tmp_path)
    assert [each[:2] for each in found] == [("checkpoint-99", 10), ("checkpoint-20", 20), ("checkpoint-30", 30)]
    # The count may also have started anew, so that a conversion must be told which is meant.
    assert answer("convert-zero", run, tmp_path / "out.pt")["error"]["kind"] == "newer-checkpoint"
    assert "error" not in answer("convert-zero", run, tmp_path / "out.pt", "--tag", "checkpoint-99")


def test_verifying_reads_the_trainers_own_files_as_restore_does(tmp_path):
    run = whole_runs.trainer(tmp_path, (10, 20))
    optimizer = run / "checkpoint-20" / "optimizer.pt"
    corpus.flip_bit(optimizer, corpus.entry_offset(optimizer, "data/1"))
    assert answer("restore", at_one_time(run))["global_steps"] == 10
    assert ckpt("inspect", run, "--verify", "--json").expect(1).kinds("problems") == ["crc-mismatch"]
    ckpt("inspect", run / "checkpoint-20" / "model.safetensors", "--verify").expect(0)
