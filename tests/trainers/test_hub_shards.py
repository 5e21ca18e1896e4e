"""The shards of torch's Hugging Face writer, against the live model."""

import shutil

import pytest

from support import corpus
from support.cli import ckpt
from support.trainers import (
    EITHER_MAY_BE_MIXED,
    assert_exact,
    converted,
    copy_of,
    refusal,
    run_of,
    swap,
    truncate,
    truth,
)


def shard(run, rank, step=4):
    return run / f"step-{step}/shard-{rank + 1:05}-model-00001-of-00001.safetensors"


def test_converts_bit_for_bit_from_the_run_or_from_one_file(tmp_path):
    run = run_of("hub-shards")
    assert assert_exact(run, truth("hub-shards"), tmp_path)["layout"] == "dcp-safetensors"
    assert_exact(shard(run, 1, step=2), truth("hub-shards", "-2"), tmp_path)
    report = ckpt("inspect", run, "--json").expect(0).json
    assert (report["global_steps"], report["world_size"]) == (4, 2)
    assert ckpt("restore", run, "--json").json["level"] == "weights"


def test_it_says_so_where_a_lost_last_rank_would_not_show(tmp_path):
    found, result = converted(run_of("hub-shards-tp"), tmp_path, "--accept", "world-size-unknown")
    corpus.assert_same_bits(found, truth("hub-shards-tp"))
    assert result.kinds("warnings") == ["world-size-unknown"]


@pytest.mark.parametrize(
    ("damage", "kind"),
    [
        (lambda run: shard(run, 0).unlink(), "missing-rank"),
        (lambda run: shard(run, 1).unlink(), "missing-rank"),
        (lambda run: truncate(shard(run, 1)), "truncated"),
        (lambda run: shutil.copy(shard(run, 1, step=2), shard(run, 1)), "mixed-steps"),
        (lambda run: shutil.copy(shard(run, 0), shard(run, 1)), "missing-rank"),
    ],
)
def test_a_damaged_rank_is_refused_and_restore_goes_back(damage, kind, tmp_path, monkeypatch):
    monkeypatch.setattr("ckpt_cli.core.runs.in_progress.LOOKS_APART_S", 0)
    run = copy_of("hub-shards", tmp_path)
    damage(run)
    assert refusal(run, tmp_path)["kind"] == kind
    assert ckpt("restore", run, "--json", *EITHER_MAY_BE_MIXED).json["global_steps"] == 2


def test_swapped_files_do_no_harm_since_each_holds_its_offsets(tmp_path):
    run = copy_of("hub-shards", tmp_path)
    swap(shard(run, 0), shard(run, 1))
    assert_exact(run, truth("hub-shards"), tmp_path)


@pytest.mark.parametrize("name", [f"shard-{rank:05}-model-{part:05}" for rank in (1, 2, 3, 4) for part in (1, 2)])
def test_no_lost_file_passes_in_silence(name, tmp_path):
    run = copy_of("hub-shards-tp", tmp_path)
    corpus.only(run / "step-2", f"{name}-*").unlink()
    assert refusal(run, tmp_path)["kind"] == "missing-shard"
