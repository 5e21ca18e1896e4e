"""Real saves of Ulysses and of the fast writer, from generators/make_file_name_cases.py."""

import shutil

import pytest
from safetensors.torch import load_file

from support import corpus
from support.cli import ckpt

ULYSSES = ["ulysses-z2", "ulysses-z3"]


def copy_of(case, folder):
    return corpus.copy_of(f"file-names/{case}", folder)


def assert_exact(case, run, *flags):
    out = run.parent / "out.safetensors"
    result = ckpt("convert-zero", run, out, "--json", "--force", *flags).expect(0)
    corpus.assert_same_bits(load_file(out), corpus.expected(f"file-names/{case}"))
    return result.kinds("warnings")


def failure(run):
    return ckpt("convert-zero", run, run.parent / "never.pt", "--json").expect(2).json["error"]["problems"]


@pytest.mark.parametrize("is_configured", [True, False])
@pytest.mark.parametrize("case", ULYSSES)
def test_ulysses_is_healthy(case, is_configured, tmp_path):
    run = copy_of(case, tmp_path)
    for path in () if is_configured else run.rglob("*model_states.pt"):
        corpus.edit(path, lambda saved: saved["ds_config"].pop("sequence_parallel_size"))
    assert assert_exact(case, run) == []
    report = ckpt("inspect", run, "--verify", "--json").expect(0).json
    assert (report["world_size"], report["tensor_parallel"], report["problems"]) == (4, 1, [])
    ckpt("restore", run).expect(0)
    refused = ckpt("restore", run, "--to", tmp_path / "two", "--world-size", 2, "--json").expect(2)
    assert refused.kinds("error") == ["sequence-parallel"]


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        ("ulysses-z2", "*rank_3_*"),
        ("ulysses-z2", "*rank_2_*"),
        ("ulysses-z2", "*mp_rank_01*"),
        ("ulysses-z2", "*model_states.pt"),
        ("ulysses-z3", "*rank_1_*optim*"),
        ("ulysses-z3", "*rank_3_*model*"),
    ],
)
def test_a_lost_ulysses_file_is_named(case, pattern, tmp_path):
    run = copy_of(case, tmp_path)
    lost = list(run.rglob(pattern))
    for path in lost:
        path.unlink()
    (problem,) = failure(run)
    assert lost
    assert all(path.name in problem["message"] for path in lost)


def test_ulysses_shards_among_plain_ones_are_refused(tmp_path):
    run = copy_of("ulysses-z2", tmp_path)
    shard = corpus.only(run, "*rank_1_mp*")
    shutil.copy(shard, shard.with_name(shard.name.replace("mp_rank_01", "mp_rank_00")))
    assert failure(run)[0]["kind"] == "mixed-saves"


def test_tensor_parallel_slices_are_never_taken_for_ulysses_partitions(tmp_path):
    run = corpus.copy_of("tp-z2-bf16-w4-tp2-dp2", tmp_path)
    corpus.edit(corpus.only(run, "mp_rank_00*"), lambda saved: saved.update(ds_version="0.19.4"))
    for pattern in ("*rank_0_mp_rank_01*", "*rank_1_mp_rank_00*", "mp_rank_01*"):
        corpus.only(run, pattern).unlink()
    assert "missing-rank" in [each["kind"] for each in failure(run)]


@pytest.mark.parametrize("case", ["fast-z2-one-writer", "fast-z2-two-writers", "fast-z0-two-writers-legacy", "fast-z3"])
def test_fast_writers_whole_files_are_exact(case, tmp_path):
    run = copy_of(case, tmp_path)
    assert assert_exact(case, run) == []
    assert ckpt("restore", run, "--json").kinds("warnings") == ([] if case == "fast-z3" else ["fast-writer-names"])
    ckpt("inspect", run, "--verify").expect(0)
    for path in sorted(run.rglob("*.pt-*"), reverse=True):  # as the hint says
        path.replace(path.with_name(path.name.partition("-")[0]))
    assert assert_exact(case, run) == []


@pytest.mark.parametrize("case", ["fast-z0-split", "fast-z2-split"])
def test_a_fast_writers_share_is_refused_and_is_not_called_damage(case, tmp_path):
    run = copy_of(case, tmp_path)
    assert [each["kind"] for each in failure(run)] == ["fast-writer-share"]
    before = corpus.snapshot(run)
    assert ckpt("restore", run, "--apply").code
    assert corpus.snapshot(run) == before


@pytest.mark.parametrize(("case", "writers"), [("fast-z2-two-writers", 2), ("fast-z0-two-writers-legacy", 1)])
def test_a_file_that_cannot_be_a_share_is_truncated(case, writers, tmp_path):
    run = copy_of(case, tmp_path)
    path = corpus.only(run, "mp_rank*-0.2")
    path.write_bytes(path.read_bytes()[:-100])
    path.rename(path.with_suffix(f".{writers}"))
    assert [each["kind"] for each in failure(run)] == ["truncated"]


def test_files_of_two_engines_in_one_tag_are_reported(tmp_path):
    run = copy_of("fast-z2-one-writer", tmp_path)
    for path in list(run.rglob("*.pt-*")):
        shutil.copy(path, path.with_name(path.name.partition("-")[0]))
    assert assert_exact("fast-z2-one-writer", run) == []
    assert ckpt("inspect", run, "--json").says("ignored")
