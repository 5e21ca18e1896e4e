"""All that a release stored opens whole. The samples were written by the releases themselves."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import ckpt_cli
from support import compatibility, corpus
from support.cli import ckpt
from support.compatibility import RELEASES, SAMPLES, released
from support.pruning import weights
from support.ranks import run_ranks

LATER = SAMPLES / "abd4c46" / "stored"
"""The first release had no `prune`, `average` or `--all-tags`."""


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def stored(release, tmp_path):
    return shutil.copytree(SAMPLES / release / "stored", tmp_path / "stored")


@pytest.mark.parametrize(
    ("name", "made_from"),
    [
        *((name, "z2") for name in ("model.safetensors", "model.pt", "safetensors-shards", "torch-shards", "resized")),
        ("lightning.ckpt", "lightning"),
    ],
)
def test_outputs_open_whole(name, made_from, stored):
    assert ckpt("inspect", stored / name, "--verify", "--json").expect(0).kinds("warnings") == []
    corpus.assert_same_bits(ckpt_cli.load_state_dict(stored / name), corpus.expected(compatibility.INPUTS[made_from]))


def test_an_adapter_opens_whole(stored):
    file = stored / "adapter/adapter_model.safetensors"
    corpus.assert_same_bits(ckpt_cli.load_state_dict(stored / "adapter"), load_file(file))


def test_a_resized_tag_keeps_its_moments_and_can_be_resized_back(stored):
    source = corpus.source(compatibility.INPUTS["z2"])
    ckpt("restore", stored / "resized", "--to", stored / "back", "--world-size", 3, "--stage", 2).expect(0)
    for run in ("resized", "back"):
        ckpt("diff-state", source, stored / run, "--optimizer").expect(0)


@pytest.mark.parametrize(("name", "step", "dtype"), [("restore", 2, torch.bfloat16), ("restore_backup", 1, None)])
def test_saved_files_open_whole(name, step, dtype, stored):
    found = ckpt_cli.load_checkpoint(stored / f"save/{name}.pt")
    corpus.assert_same_bits(found["state_dict"], compatibility.small_model().to(dtype).state_dict())
    assert found["global_step"] == step
    assert ckpt_cli.tensor_to_object(found["extra"]) == {"seen": {step}, "name": b"x"}


def assert_goes_on(found, uninterrupted, start):
    assert (found["start"], found["level"]) == (start, "full")
    assert found["losses"] == pytest.approx(uninterrupted["losses"][start:], rel=1e-4)


@pytest.mark.parametrize("start", [4, 2], ids=["primary", "backup"])
def test_a_restorer_goes_on_as_the_release_did(start, release, stored):
    if start == 2:
        (stored / "restorer-torch/restore.pt").unlink()
    found = compatibility.restorer_loop(stored / "restorer-torch", 7, seed=1)
    assert_goes_on(found, released(release, "training")["torch"], start)


def test_a_restorer_of_an_engine_goes_on_as_the_release_did(release, stored):
    ranks = run_ranks(compatibility.restorer_loop, "restorer-engine", 7, 2, 1, folder=stored)
    for found, uninterrupted in zip(ranks, released(release, "training")["engine"], strict=True):
        assert_goes_on(found, uninterrupted, 4)


@pytest.mark.parametrize("case", ["z3-bf16-w2-client-state", "dcp-fsdp2-w2", "lightning-z2-plain"])
def test_slimmed_checkpoints_open_whole(case):
    slimmed, source = LATER / "slimmed" / case, corpus.source(case)
    assert weights(slimmed) == weights(source)
    found, whole = ckpt("inspect", slimmed, "--verify", "--json").expect(0).json, ckpt("inspect", source, "--json").json
    assert found["layout"] == "slimmed"
    for field in ("global_steps", "zero_stage", "world_size", "ds_config", "counts"):
        assert found[field] == whole[field], field


def test_an_average_still_names_its_inputs():
    found = ckpt("inspect", LATER / "average.safetensors", "--verify", "--json").expect(0).json
    assert "global_step10" in str(found["metadata"])


@pytest.fixture(scope="module")
def exported_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    compatibility.lay_out(folder)
    shutil.copytree(LATER / "all-tags", folder / "stored/all-tags")
    return folder


@pytest.mark.parametrize("line", compatibility.ALL_TAGS)
def test_outputs_of_all_tags_are_still_up_to_date(line, exported_runs, monkeypatch):
    monkeypatch.chdir(exported_runs)
    assert compatibility.convert_all_tags(line) == {"up-to-date"}
