"""One rank's file of a parallel save is never passed off as the whole model."""

import argparse

import pytest

from support import corpus
from support.cli import ckpt
from support.small_models import Net, saved


def convert(source, out, *flags):
    return ckpt("convert-zero", source, out, "--json", *flags)


@pytest.mark.parametrize(
    ("name", "beside"),
    [
        ("rank.pt", {"args": argparse.Namespace(tensor_model_parallel_size=2)}),
        ("rank.pt", {"cfg": {"pipeline_model_parallel_size": 4}}),
        ("copied.pt", {"mp_world_size": 2}),
        ("weights_world_size_2_rank_0.pt", {}),
    ],
)
def test_a_file_that_records_it_is_refused(name, beside, tmp_path):
    source, out = saved(tmp_path / name, {"model": Net().state_dict(), **beside}), tmp_path / "out.safetensors"
    assert convert(source, out).expect(2).kinds("error") == ["one-rank"]
    assert ckpt("inspect", source, "--json").expect(0).kinds("warnings") == ["one-rank"]
    assert not out.exists()
    assert convert(source, out, "--allow-missing").expect(0).kinds("warnings") == ["one-rank"]


@pytest.mark.parametrize(
    ("case", "file"), [("tp-z1-bf16-w2-tp2", "mp_rank_01_model*"), ("moe-z1-bf16-w2-ep2", "mp_rank_00_model*")]
)
def test_deepspeeds_file_is_refused_even_away_from_its_tag(case, file, tmp_path):
    source = tmp_path / "model.pt"
    source.write_bytes(corpus.only(corpus.source(case), file).read_bytes())
    assert convert(source, tmp_path / "out.pt").expect(2).kinds("error") == ["one-rank"]


@pytest.mark.parametrize("name", ["consolidated.0{}.pth", "model-tp{}.safetensors", "rank_{}/model.pt"])
def test_a_neighbour_of_another_rank_is_refused_and_never_filled(name, tmp_path):
    for rank in range(2):
        (tmp_path / name.format(rank)).parent.mkdir(exist_ok=True)
        source = saved(tmp_path / name.format(rank), dict(Net(depth=1).state_dict()))
    assert convert(source, tmp_path / "out.pt").expect(2).kinds("error") == ["one-shard"]
    base = saved(tmp_path / "base.pt", Net())
    assert convert(source, tmp_path / "filled.pt", "--base", base, "--accept", "one-shard").expect(2).kinds(
        "error"
    ) == ["one-shard"]


def test_whole_models_are_not_mistaken_for_ranks(tmp_path):
    merged = saved(tmp_path / "merged.pt", {"model": Net().state_dict(), "args": {"tensor_model_parallel_size": 2}})
    adapters = [saved(tmp_path / f"lora-rank{rank}.pt", Net()) for rank in (8, 16)]
    for source in (merged, adapters[0]):
        convert(source, tmp_path / "out.pt", "--strict", "--force").expect(0)
