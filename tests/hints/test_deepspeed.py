"""The commands and flags that the DeepSpeed reader suggests, pasted into a shell."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from support import corpus, resizing
from support.cli import ckpt
from support.hints import flag_in, follows, words


def problem_of(run, *flags):
    return ckpt("convert-zero", run, run / "never.pt", "--json", *flags).expect(2).json["error"]["problems"][0]


def hint_of(run, *flags):
    return problem_of(run, *flags)["hint"]


def assert_gives(wanted, run, *flags):
    ckpt("convert-zero", run, run.parent / "out.safetensors", "--force", *flags).expect(0)
    corpus.assert_same_bits(load_file(run.parent / "out.safetensors"), wanted)


def rounded(case):
    return {name: each.bfloat16().float() for name, each in corpus.expected(case).items()}


def edit_models(run, change):
    for path in run.rglob("*model_states.pt"):
        corpus.edit(path, change)


def zero_setting(**settings):
    return lambda run: edit_models(run, lambda saved: saved["ds_config"]["zero_optimization"].update(settings))


def legacy_shards(run):
    resizing.edit_shards(run, lambda _, optimizer: optimizer.update(local_sub_partitions_of_fp32_groups=[]))


def moved_away(run, pattern):
    other = run.parent / "far" / "away" / "node 1" / "global_step3"
    other.mkdir(parents=True)
    for path in list(run.rglob(pattern)):
        shutil.move(path, other)
    return other.parent


def filled(hint, flag, value):
    """The flag as the hint spells it, with `value` for its placeholder."""
    return flag_in(hint, flag)[0], value


@follows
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


@follows
def test_a_tag_that_lacks_a_shard(folder):
    run = corpus.copy_of("z2-bf16-w3", folder)
    other = moved_away(run, "*pp_rank_1_*")
    assert_gives(corpus.expected("z2-bf16-w3"), run, *filled(hint_of(run), "--also", other))
    assert_gives(rounded("z2-bf16-w3"), run, *re.findall(r"lost, (--\S+)", hint_of(run)))


@follows
def test_a_tag_without_any_shard(folder):
    run = corpus.copy_of("z2-bf16-w3", folder)
    other = moved_away(run, "*optim_states.pt")
    (note,) = ckpt("inspect", run, "--json").expect(0).json["notes"]
    assert_gives(corpus.expected("z2-bf16-w3"), run, *filled(note, "--also", other), "--strict")


@follows
def test_one_nodes_share_of_a_tag(folder):
    run = corpus.copy_of("z2-bf16-w3", folder)
    edit_models(run, lambda saved: saved["ds_config"].update(checkpoint={"use_node_local_storage": True}))
    other = moved_away(run, "*pp_rank_1_*")
    shutil.copytree(corpus.source("z2-bf16-w3") / "global_step3", run / "global_step2")
    restore = "restore", run, "--to", folder / "whole", "--json"
    hint = ckpt("restore", run, "--apply", "--json").expect(2).json["error"]["hint"]
    assert ckpt(*restore, *filled(hint, "--also", other)).expect(0).json["tag"] == "global_step3"
    assert_gives(corpus.expected("z2-bf16-w3"), folder / "whole")


def assert_gives_16_bit_weights(case, change, folder):
    change(run := corpus.copy_of(case, folder))
    assert_gives(rounded(case), run, *re.findall(r"--[\w-]+", hint_of(run)))


@follows
def test_zenflow(folder):
    assert_gives_16_bit_weights("z2-bf16-w3", zero_setting(zenflow={}), folder)


@follows
def test_legacy_stage_1(folder):
    assert_gives_16_bit_weights("z1-bf16-w2", legacy_shards, folder)


@follows
def test_a_universal_checkpoint_of_a_shuffled_run(folder):
    assert_gives_16_bit_weights("universal-z2-bf16-w3", zero_setting(round_robin_gradients=True), folder)


@follows
def test_stage_3_has_only_its_masters(folder):
    run = corpus.copy_of("z3-bf16-w3", folder)
    assert hint_of(run, "--without-masters") == "Leave out --without-masters."
    assert_gives(corpus.expected("z3-bf16-w3"), run)


@follows
def test_a_key_that_is_a_part_of_the_model(folder):
    run, whole = corpus.copy_of("z2-bf16-w3", folder), corpus.expected("z2-bf16-w3")
    part = {name.removeprefix("layers.0."): each for name, each in whole.items() if name.startswith("layers.0.")}
    assert_gives(part, run, *words(hint_of(run, "--key", "layers.0").partition("instead: ")[2]))


@follows
def test_names_that_nothing_settles(folder):
    def rename(saved):
        (group,) = saved["param_shapes"]
        saved["param_shapes"] = [{name.replace("head.", "score."): shape for name, shape in group.items()}]

    edit_models(run := corpus.copy_of("z3-bf16-w3", folder), rename)
    problem = problem_of(run)
    assert problem["tensors"] == [{"name": "head.weight"}]
    flags = *filled(problem["message"], "--exclude", "head.*"), *filled(problem["message"], "--rename", "^score=head")
    assert_gives(corpus.expected("z3-bf16-w3"), run, *flags)


@follows
def test_a_sub_group_size_that_no_file_records(folder):
    run = corpus.copy_of("z3-bf16-w3-subgroups", folder)
    edit_models(run, lambda saved: saved.update(ds_config="ds_config.json"))
    resize = "restore", run, "--to", folder / "resized", "--world-size", 2, "--json"
    ckpt(*resize, *filled(ckpt(*resize).expect(2).json["error"]["hint"], "--sub-group-size", 20)).expect(0)
    assert_gives(corpus.expected("z3-bf16-w3-subgroups"), folder / "resized")


@follows
@pytest.mark.parametrize("choice", [0, 1])
def test_round_robin_that_depends_on_the_release(choice, folder):
    run = corpus.copy_of("z2-bf16-w3-round-robin", folder)
    edit_models(run, lambda saved: saved.update(ds_version="0.12.6"))
    resize = "restore", run, "--to", folder / "resized", "--stage", 1, "--json"
    ckpt(*resize, re.findall(r"--[\w-]+", ckpt(*resize).expect(2).json["error"]["hint"])[choice]).expect(0)
    assert_gives(corpus.expected("z2-bf16-w3-round-robin"), folder / "resized")


@follows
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
