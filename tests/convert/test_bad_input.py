"""One fault at a time: `convert-zero` exits 2, says why, and leaves nothing; `inspect` exits 1."""

import os
import shutil

import pytest
from safetensors.torch import load_file

from support import corpus
from support.cli import ckpt

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


def refused(run, *flags):
    """The error of a conversion that must fail, which `inspect` must report as damage too."""
    before = corpus.snapshot(run.parent)
    result = ckpt("convert-zero", run, run.parent / "new" / "out.safetensors", "--json", *flags).expect(2)
    assert corpus.snapshot(run.parent) == before
    assert result.json["error"]["kind"] in ckpt("inspect", run, "--verify", "--json").expect(1).kinds("problems")
    return result


def shard(run, rank):
    return corpus.only(run, f"*zero_pp_rank_{rank}_*optim_states.pt")


@pytest.mark.parametrize("case", ["z1-bf16-w4", "z2-bf16-w4", "z3-fp32-w4"])
@pytest.mark.parametrize(
    ("damage", "kind"),
    [
        (lambda path: path.unlink(), "missing-rank"),
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:-30]), "truncated"),
        (lambda path: path.write_bytes(bytes(path.stat().st_size)), "corrupt"),
        (lambda path: path.write_bytes(LFS_POINTER), "lfs-pointer"),
        (lambda path: path.write_bytes(b"<html>403</html>"), "corrupt"),
        (corpus.flip_master_bit, "crc-mismatch"),
        (lambda path: corpus.flip_bit(path, corpus.entry_offset(path, "data.pkl") + 40), "crc-mismatch"),
    ],
)
@pytest.mark.parametrize("rank", [0, 3])
def test_damaged_shard(case, damage, kind, rank, tmp_path):
    run = corpus.copy_of(case, tmp_path)
    path = shard(run, rank)
    damage(path)
    result = refused(run)
    assert result.kinds("error") == [kind]
    assert path.name in result.err
    assert result.json["error"]["hint"]


@pytest.mark.parametrize(
    ("case", "pattern"),
    [("z2-bf16-w4", "*optim_states.pt"), ("z3-fp32-w4", "*optim_states.pt"), ("z3-bf16-w3-frozen", "*model_states.pt")],
)
@pytest.mark.parametrize("is_resized", [False, True])
def test_one_ranks_file_under_anothers_name(case, pattern, is_resized, tmp_path):
    run = corpus.copy_of(case, tmp_path / "source")
    if is_resized:
        ckpt("restore", run, "--to", run := tmp_path / "resized", "--world-size", 3).expect(0)
    first, second, *_ = sorted(run.rglob(pattern))
    shutil.copyfile(first, second)
    result = refused(run)
    assert result.kinds("error") == ["wrong-rank"]
    assert f"{second.name}: holds another rank's data: it was saved as {first.name}" in result.err


def test_shards_may_be_renamed_as_long_as_they_keep_their_ranks(tmp_path):
    run = corpus.copy_of("z3-bf16-w3", tmp_path)
    for path in list(run.rglob("bf16_*")):
        path.rename(path.with_name(path.name.removeprefix("bf16_")))
    ckpt("diff-state", run, corpus.source("z3-bf16-w3")).expect(0)


def test_all_problems_are_reported_at_once(tmp_path):
    run = corpus.copy_of("z2-bf16-w11", tmp_path)
    for rank in (2, 3, 4, 10):
        shard(run, rank).unlink()
    shard(run, 6).write_bytes(b"")
    shard(run, 7).write_bytes(LFS_POINTER)
    result = refused(run)
    assert result.kinds("error") == ["missing-rank", "empty", "lfs-pointer"]
    assert "ranks 2-4, 10 are missing" in result.err


def test_corruption_is_caught_when_only_part_of_an_entry_is_used(tmp_path):
    run = corpus.copy_of("z2-bf16-w4", tmp_path)
    corpus.flip_master_bit(shard(run, 0))
    assert refused(run, "--include", "embed.weight").kinds("error") == ["crc-mismatch"]
    assert "not checked" in ckpt("convert-zero", run, tmp_path / "out.pt", "--no-crc").expect(0).out


def test_a_corrupt_moment_stops_only_verification(tmp_path):
    run = corpus.copy_of("z2-bf16-w4", tmp_path)
    corpus.flip_bit(shard(run, 1), corpus.entry_offset(shard(run, 1), "data/1"))
    ckpt("convert-zero", run, tmp_path / "out.pt").expect(0)
    ckpt("inspect", run).expect(0)
    assert ckpt("inspect", run, "--verify", "--json").expect(1).kinds("problems") == ["crc-mismatch"]


def test_shards_of_two_steps(tmp_path):
    run = corpus.copy_of("z2-bf16-w2-three-tags", tmp_path)
    shutil.copy(shard(run / "global_step9", 1), run / "global_step10")
    result = refused(run)
    assert result.kinds("error") == ["mixed-steps"]
    assert "10 in rank 0, 9 in rank 1" in result.err
    assert "global_step9" in result.json["error"]["hint"]


def test_shards_of_two_steps_of_an_optimizer_that_does_not_count(tmp_path):
    run = corpus.copy_of("z3-fp32-w2", tmp_path)
    for rank in range(2):
        sgd = {"state": {}, "param_groups": [{"lr": 0.5**rank, "params": [0]}]}
        corpus.edit(
            shard(run, rank), lambda saved, sgd=sgd: saved["optimizer_state_dict"].update(optimizer_state_dict=sgd)
        )
    assert refused(run).kinds("error") == ["mixed-steps"]


def test_model_file_of_another_step(tmp_path):
    run = corpus.copy_of("z2-bf16-w2-three-tags", tmp_path)
    shutil.copy(run / "global_step9" / "mp_rank_00_model_states.pt", run / "global_step10")
    assert refused(run).kinds("error") == ["mixed-steps"]


@pytest.mark.parametrize(("small", "large"), [("z2-bf16-w3", "z2-bf16-w4"), ("z3-fp32-w2", "z3-fp32-w4")])
def test_mixed_world_sizes_are_refused_but_surplus_shards_are_not(small, large, tmp_path):
    run = corpus.copy_of(large, tmp_path)
    shutil.copytree(corpus.source(small), run, dirs_exist_ok=True)
    result = ckpt("convert-zero", run, tmp_path / "out.safetensors", "--json").expect(0)
    assert (result.kinds("warnings"), result.says("ignored")) == ([], True)
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), corpus.expected(small))
    shutil.copy(shard(corpus.source(large), 1), run / "global_step3")
    assert refused(run).kinds("error") == ["mixed-world-sizes"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("z2-bf16-w3", "z3-bf16-w3"),
        ("z3-bf16-w3", "z2-bf16-w3"),
        ("z2-fp32-w2", "z2-bf16-w3"),
        ("z2-bf16-w3", "z0-bf16-w2"),
    ],
)
def test_a_save_of_another_kind_over_the_same_tag(old, new, tmp_path):
    run = corpus.copy_of(old, tmp_path)
    shutil.copytree(corpus.source(new), run, dirs_exist_ok=True)
    assert ckpt("convert-zero", run, tmp_path / "out.safetensors", "--json").expect(0).says("ignored")
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), corpus.expected(new))


@pytest.mark.parametrize("content", [b"global_step99", b"", b"../run/global_step9", b"/etc", b"a\0b", b"x" * 9000])
def test_latest_that_names_nothing(content, tmp_path):
    run = corpus.copy_of("z2-bf16-w2-three-tags", tmp_path)
    (run / "latest").write_bytes(content)
    assert "global_step10, global_step9, best" in refused(run).json["error"]["hint"]


@pytest.mark.parametrize(
    ("case", "pattern", "kind"),
    [
        ("z2-bf16-w3", "mp_rank_00*", "missing-model-file"),
        ("z3-bf16-w3", "zero_pp_rank_0*", "missing-model-file"),
        ("z3-bf16-w3-frozen", "zero_pp_rank_2*", "missing-rank"),
        ("z2-bf16-w3", "*.pt", "empty-tag"),
        ("tp-z2-bf16-w4-tp2-dp2", "*mp_rank_01*", "missing-mp-rank"),
        ("pipe-z1-bf16-w4-pp2-dp2", "layer_03*", "missing-layer"),
        ("pipe-z1-bf16-w4-pp2-dp2", "layer_00*", "missing-layer"),
        ("pipe-z0-fp32-w2-pp2", "layer_03*", "missing-layer"),
        ("pipe-z0-fp32-w2-pp2", "layer_*", "missing-layer"),
        ("moe-z1-bf16-w2-ep2", "layer_0_expert_3*", "missing-expert"),
        ("moe-z1-bf16-w2-ep2", "layer_*", "missing-expert"),
        ("moe-z0-bf16-w2-ep2", "expp_rank_1*", "missing-rank"),
        ("universal-z2-bf16-w3", "norm.bias/fp32.pt", "missing-parameter"),
        ("dcp-fsdp2-w2", "__1_0.distcp", "missing-shard"),
        ("dcp-fsdp2-w2", ".metadata", "missing-metadata"),
    ],
)
def test_missing_files(case, pattern, kind, tmp_path):
    run = corpus.copy_of(case, tmp_path)
    for path in list(run.rglob(pattern)):
        path.unlink()
    assert set(refused(run).kinds("error")) == {kind}


@pytest.mark.parametrize("case", ["z2-bf16-w3", "old-0.4.5-z2", "pipe-z0-bf16-w2-pp2", "moe-z0-bf16-w2-ep2"])
def test_a_tag_whose_shards_were_all_deleted_is_weights_only(case, tmp_path):
    run, out = corpus.copy_of(case, tmp_path), tmp_path / "out.safetensors"
    ckpt("convert-zero", run, tmp_path / "own.safetensors", "--without-masters").expect(0)
    for path in list(run.rglob("*optim_states.pt")):
        path.unlink()
    assert ckpt("convert-zero", run, out, "--json", "--strict").expect(0).says("not the fp32 masters")
    corpus.assert_same_bits(load_file(out), load_file(tmp_path / "own.safetensors"))
    assert ckpt("inspect", run, "--verify", "--json", "--strict").expect(0).says("not the fp32 masters")
    assert ckpt("restore", run, "--json").json["level"] == "weights"


def test_stage_3_weights_need_only_one_model_file_but_a_resume_needs_all(tmp_path):
    run = corpus.copy_of("z3-bf16-w3", tmp_path)
    corpus.only(run, "zero_pp_rank_2*").unlink()
    assert ckpt("convert-zero", run, tmp_path / "out.safetensors", "--json").expect(0).kinds("warnings") == [
        "missing-rank"
    ]
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), corpus.expected("z3-bf16-w3"))
    ckpt("inspect", run).expect(1)


def test_the_model_file_is_enough_when_shards_are_lost(tmp_path):
    run = corpus.copy_of("z2-bf16-w3", tmp_path)
    shard(run, 1).unlink()
    assert "--without-masters" in refused(run).err
    ckpt("convert-zero", run, tmp_path / "out.safetensors", "--without-masters").expect(0)
    rounded = {name: each.bfloat16().float() for name, each in corpus.expected("z2-bf16-w3").items()}
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), rounded)


@pytest.mark.parametrize("command", [["inspect"], ["convert-zero", "out.pt"]])
def test_things_that_are_no_checkpoint(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("logs")
    os.mkfifo("pipe.pt")
    (tmp_path / "logs" / "notes.txt").write_text("lr 0.1")
    (tmp_path / "config.json").write_text("{}")
    shutil.make_archive("packed", "zip", corpus.source("z2-bf16-w3"))
    kinds = {"logs": "no-checkpoint", "nowhere": "not-found", "pipe.pt": "not-found"}
    for path, kind in (
        kinds | dict.fromkeys(["logs/notes.txt", "config.json", "packed.zip"], "not-a-checkpoint")
    ).items():
        assert ckpt(command[0], path, *command[1:], "--json").expect(2).kinds("error") == [kind]
