"""The limits on `.metadata` grow with the checkpoint that it describes, and only wanted chunks are built."""

import os

import pytest
import torch
import torch.distributed.checkpoint as dcp

from ckpt_cli.core import limits
from ckpt_cli.core.layouts.dcp import stored
from support import corpus
from support.cli import ckpt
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


@pytest.mark.parametrize("case", ["dcp-fsdp2-w2", "dcp-fsdp2-w3-nested"])
def test_weights_are_converted_without_building_the_optimizers_chunks(case, tmp_path, monkeypatch):
    built, build = [], stored._chunk
    monkeypatch.setattr(stored, "_chunk", lambda name, *rest: built.append(name) or build(name, *rest))
    ckpt("convert-zero", corpus.source(case), tmp_path / "out.safetensors").expect(0)
    assert built
    assert not [name for name in built if "exp_avg" in name]
    ckpt("inspect", corpus.source(case), "--verify").expect(0)
    assert [name for name in built if "exp_avg" in name]
