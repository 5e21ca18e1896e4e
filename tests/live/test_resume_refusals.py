"""`resume` runs no call that a tag names unless it is trusted, and has the doubts that `ckpt restore` has."""

import argparse
import collections
import datetime
import io
import os
import pathlib
import shutil
import zipfile
from operator import methodcaller

import numpy as np
import pytest
import torch

from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.location import Location
from ckpt_cli.live.trust import calls_in_saving, require_harmless
from support import corpus
from support import training_runs as runs
from support.crashed_runs import MODEL_FILE
from support.ranks import run_ranks

SHARD = "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def makes(folder):
    return Call(os.makedirs, str(folder), 0o755, True)


def hides(value):
    """One of torch's own functions, which unpickles its argument."""
    file = io.BytesIO()
    torch.save(value, file)
    return Call(torch.storage._load_from_bytes, file.getvalue())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    run_ranks(runs.train_and_save, 2, (2, 4), 4, world_size=1, folder=folder)
    return folder / "run"


def changed_copy(trained, run, name, change, **options):
    path = shutil.copytree(trained, run) / "global_step4" / name
    state = torch.load(path, weights_only=False)
    change(state)
    torch.save(state, path, **options)
    return run


def resumed(folders, **options):
    return run_ranks(runs.resume_in_each, folders, options, world_size=1, folder=folders[0].parent)[0]


def test_a_call_in_any_file_of_the_tag_runs_only_if_trusted(tmp_path, trained):
    marks = tmp_path / "marks"
    places = {
        "client state": (MODEL_FILE, makes, {}),
        "shard": (SHARD, makes, {}),
        "inner pickle": (MODEL_FILE, lambda mark: hides(makes(mark)), {}),
        "old format": (SHARD, makes, {"_use_new_zipfile_serialization": False}),
    }
    folders = [
        changed_copy(trained, tmp_path / place, name, methodcaller("update", x=make(marks / place)), **how)
        for place, (name, make, how) in places.items()
    ]
    assert resumed(folders) == ["holds-objects"] * len(places)
    assert not marks.exists()
    assert resumed(folders, trusted=True) == ["full"] * len(places)
    assert set(os.listdir(marks)) == places.keys()


def test_plain_values_need_no_trust(tmp_path, trained):
    plain = {
        "args": argparse.Namespace(data=pathlib.Path("data"), sizes={1, 2}, dtype=torch.bfloat16),
        "random": [np.random.get_state(), torch.get_rng_state()],
        "best": np.float64(0.5),
        "began": datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc),
        "counts": collections.defaultdict(list, a=[b"\xff", collections.Counter("aab")]),
    }
    assert resumed([changed_copy(trained, tmp_path / "run", MODEL_FILE, lambda state: state.update(plain))]) == ["full"]


@pytest.mark.parametrize(
    "value",
    [Call(torch.load, "file"), Call(getattr, "text", "upper"), np.array([None]), torch.nn.Linear(1, 1), print],
    ids=["torch.load", "getattr", "array of objects", "module", "function"],
)
def test_the_list_is_exact(value):
    assert calls_in_saving({"inner": [value]})


def test_what_deepspeed_writes_is_on_the_list():
    cases = corpus.cases("z*", "old-*", "cuda-*", "moe-*", "pipe-*", "tp-*", "universal-*", "autoep-*", "hf-*")
    tags = {file.parent for case in cases for file in (corpus.CORPUS / case).rglob("*model_states.pt")}
    assert len(tags) > 100
    for tag in tags:
        if "client-state" not in str(tag):
            require_harmless(Location(str(tag)))


def test_the_files_of_a_universal_checkpoint_are_checked(tmp_path):
    file = next(corpus.copy_of("universal-z2-bf16-w3", tmp_path).rglob("fp32.pt"))
    corpus.edit(file, lambda state: state.update(x=makes(tmp_path / "mark")))
    with pytest.raises(CkptError, match=r"fp32\.pt: would run code .* os\.makedirs"):
        require_harmless(Location(str(file.parents[2])))


def test_restorer_says_at_its_start_that_an_engines_save_will_need_trust(tmp_path):
    found = run_ranks(runs.restorer_with_objects, world_size=1, folder=tmp_path)
    assert found == [["holds-objects", (None, 1), ("full", 1)]]


def test_a_newer_tag_that_could_not_be_read_is_passed_over_only_if_accepted(tmp_path, trained):
    run = shutil.copytree(trained, tmp_path / "run")
    with (
        zipfile.ZipFile(trained / "global_step4" / SHARD) as old,
        zipfile.ZipFile(run / "global_step4" / SHARD, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert resumed([run]) == ["unread-candidate"]
    assert resumed([run], accept="unread-candidate") == ["full"]


def test_masters_of_another_run_are_not_resumed_from(tmp_path, trained):
    def shift(state):
        state["optimizer_state_dict"]["single_partition_of_fp32_groups"][0].data[:60] += 1

    run = changed_copy(trained, tmp_path / "run", SHARD, shift)
    assert resumed([run]) == ["masters-differ-from-copy"]
    assert resumed([run], accept="masters-differ-from-copy") == ["full"]
