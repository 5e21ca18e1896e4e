"""The limits on `.metadata` grow with the checkpoint that it describes."""

import os

import pytest
import torch
import torch.distributed.checkpoint as dcp

from ckpt_cli.core import limits
from support.trainers import assert_exact, refusal

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
WEIGHTS = {f"layer{number}.weight": torch.full((2,), float(number)) for number in range(20)}


@pytest.fixture
def folder(tmp_path):
    dcp.save(WEIGHTS, checkpoint_id=tmp_path / "step", no_dist=True)
    return tmp_path / "step"


def with_files(folder, count):
    for rank in range(1, count):
        (folder / f"__{rank}_0.distcp").touch()


@pytest.mark.parametrize("grow", [lambda at: with_files(at, 64), lambda at: os.truncate(at / "__0_0.distcp", 4 << 30)])
def test_more_files_or_more_data_allow_more_instructions(grow, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PICKLE_OPERATIONS", 1000)
    assert refusal(folder, tmp_path)["kind"] == "limit"
    grow(folder)
    assert_exact(folder, WEIGHTS, tmp_path)


@pytest.mark.parametrize(("files", "most_mib"), [(1, 128), (256, 408), (2048, 1536)])
def test_past_the_limit_its_size_alone_refuses_it(files, most_mib, folder, tmp_path):
    with_files(folder, files)
    os.truncate(folder / ".metadata", (most_mib << 20) + 1)
    assert (
        f"bytes ({(most_mib << 20) + 1:,}) is past the limit of {most_mib << 20:,}"
        in refusal(folder, tmp_path)["message"]
    )
