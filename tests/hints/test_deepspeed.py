"""The commands and flags that the DeepSpeed reader suggests, pasted into a shell."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from support import corpus
from support.cli import ckpt
from support.hints import follows, words


def hint_of(run):
    return ckpt("convert-zero", run, run / "never.pt", "--json").expect(2).json["error"]["problems"][0]["hint"]


@follows("ranks:_missing_shards")
@pytest.mark.parametrize("case", ["z2-bf16-w4", "file-names/ulysses-z3"])
def test_also_names_the_other_nodes_folders(case, folder):
    run = corpus.copy_of(case, folder / "node 0")
    for rank in (1, 3):
        for path in list(run.rglob(f"*pp_rank_{rank}_*")):
            other = folder / f"node {rank}" / "run" / path.parent.name
            other.mkdir(parents=True, exist_ok=True)
            shutil.move(path, other)
    ckpt("convert-zero", run, folder / "out.safetensors", *words(hint_of(run).partition("add: ")[2])).expect(0)
    corpus.assert_same_bits(load_file(folder / "out.safetensors"), corpus.expected(case))


def test_without_masters_gives_the_weights_of_a_tag_that_lost_a_shard(folder):
    run = corpus.copy_of("z2-bf16-w3", folder)
    corpus.only(run, "*pp_rank_1_*").unlink()
    assert "--without-masters" in hint_of(run)
    ckpt("convert-zero", run, folder / "out.safetensors", "--without-masters").expect(0)
    rounded = {name: each.bfloat16().float() for name, each in corpus.expected("z2-bf16-w3").items()}
    corpus.assert_same_bits(load_file(folder / "out.safetensors"), rounded)


@follows("naming:_unnamed")
@pytest.mark.parametrize("is_corrupt", [False, True])
def test_masters_that_cannot_be_named(is_corrupt, folder):
    path = folder / "tag" / "mp_rank_00_model_states.pt"
    path.parent.mkdir()
    module = {name: torch.ones(4, dtype=torch.bfloat16) for name in "ab"}
    torch.save({"module": module, "optimizer": {"fp32_groups": [[torch.ones(4) + 1e-4]]}}, path)
    if is_corrupt:
        corpus.flip_bit(path, corpus.entry_offset(path, "data/2"), 0)
    (command,) = re.findall(r"`ckpt (.*?)`", hint_of(path.parent))
    assert ("crc-mismatch" in ckpt(*words(command), "--json").expect(int(is_corrupt)).kinds("problems")) == is_corrupt
    ckpt("convert-zero", path.parent, folder / "out.safetensors", "--without-masters").expect(0)
    corpus.assert_same_bits(load_file(folder / "out.safetensors"), {name: torch.ones(4) for name in "ab"})
