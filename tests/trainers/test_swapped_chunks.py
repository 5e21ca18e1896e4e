"""Files of a distributed checkpoint that differ only in their values, so that only other steps show a swap."""

import pickle
import shutil

import pytest

from support.cli import ckpt
from support.trainers import assert_exact, copy_of, refusal, swap, truth

CASE = "dcp-even"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("ckpt_cli.core.runs.in_progress.LOOKS_APART_S", 0)
    run = copy_of(CASE, tmp_path)
    files = sorted(run.glob("step-3/*.distcp"))
    assert len({each.stat().st_size for each in files}) == 1
    swap(*files)
    return run


def test_two_other_steps_show_which_is_wrong(run, tmp_path):
    assert refusal(run, tmp_path)["kind"] == "wrong-rank"
    assert_exact(run / "step-2", truth(CASE, "-2"), tmp_path)
    assert ckpt("restore", run, "--json").json["global_steps"] == 2


def test_one_other_step_casts_doubt_on_both(run, tmp_path):
    shutil.rmtree(run / "step-1")
    for step in ("step-2", "step-3"):
        assert refusal(run / step, tmp_path)["kind"] == "wrong-rank"


def test_ranks_that_were_dealt_other_slices_are_no_damage(run, tmp_path):
    path = run / "step-3/.metadata"
    metadata = pickle.loads(path.read_bytes())
    for place in metadata.storage_data.values():
        place.relative_path = {"__0_0.distcp": "__1_0.distcp", "__1_0.distcp": "__0_0.distcp"}[place.relative_path]
    path.write_bytes(pickle.dumps(metadata))
    assert_exact(run, truth(CASE), tmp_path)
