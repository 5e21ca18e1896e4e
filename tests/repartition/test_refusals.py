"""What cannot be carried exactly is refused by name, and damage is found, with nothing left behind."""

import pytest
import torch

from ckpt_cli.core.errors import CkptError, DamagedError, UnsupportedError
from support import corpus
from support.resizing import edit_shards, resize, table


def refusal(source, tmp_path, *args, error=UnsupportedError, **options):
    before = corpus.snapshot(tmp_path)
    with pytest.raises(error) as caught:
        resize(source, tmp_path / "out", *args, **options)
    assert corpus.snapshot(tmp_path) == before
    assert error is not UnsupportedError or "ckpt convert-zero" in caught.value.hint
    return caught.value


def edit_models(run, change):
    for path in run.rglob("*mp_rank_00_model_states.pt"):
        corpus.edit(path, change)


def first_state(optimizer):
    return (optimizer.get("base_optimizer_state") or optimizer["optimizer_state_dict"])["state"][0]


@pytest.mark.parametrize(
    ("case", "world_size", "stage", "words"),
    [
        ("moe-z2-bf16-w4-ep2", 3, None, "would change that expert size"),
        ("moe-z0-bf16-w2-ep2", 1, None, "would change that expert size"),
        ("moe-z2-bf16-w4-ep2", 2, 3, "experts"),
        ("pipe-z1-bf16-w4-pp2-dp2", 2, 2, "pipeline"),
        ("z1-bf16-w3-bf16opt", 3, 2, "BF16_Optimizer"),
        ("z0-bf16-w2", 2, 1, "without ZeRO"),
        ("z2-bf16-w3", 2, 0, "without ZeRO"),
        ("z2-bf16-w3-elastic", 2, 3, "elastic"),
        ("z2-bf16-w2-left-out", 2, 3, "layers.0.mlp.down_proj.weight"),
        ("z3-bf16-w2-left-out", 2, 2, "layers.0.mlp.down_proj.weight"),
        ("z3-bf16-w2-keep-fp32", 2, 2, "mixes bfloat16, float32"),
        ("old-0.7.7-z3", 2, 2, "before DeepSpeed 0.8.0"),
        ("old-0.8.3-z2", 2, 3, "frozen parameters"),
    ],
)
def test_layouts(case, world_size, stage, words, tmp_path):
    assert words in refusal(corpus.source(case), tmp_path, world_size, stage).message


@pytest.mark.parametrize("case", ["z2-bf16-w3", "z3-bf16-w3"])
@pytest.mark.parametrize(
    ("added", "words"),
    [
        (lambda rank, like: {"state1": like.to(torch.uint8), "qmap1": torch.ones(256)}, "8-bit optimizer"),
        (lambda rank, like: {"RMS": torch.tensor(0.5)}, "factored optimizer"),
        (lambda rank, like: {"codes": like.to(torch.int8)}, "`codes` of parameter group 0"),
        (lambda rank, like: {"whole": like.repeat(3)}, "`whole` of parameter group 0"),
        (lambda rank, like: {"factors": [like.clone()]}, "`factors` of parameter group 0"),
        (lambda rank, like: {"norm": torch.tensor(float(rank))}, "differs between ranks"),
        (lambda rank, like: {"late": like.clone()} if rank else {}, "only some ranks"),
    ],
)
def test_states_that_are_not_per_element(case, added, words, tmp_path):
    run = corpus.copy_of(case, tmp_path)
    edit_shards(run, lambda rank, each: first_state(each).update(added(rank, first_state(each)["exp_avg"])))
    assert words in refusal(run, tmp_path, 2).message


def test_sub_groups_at_different_steps(tmp_path):
    run = corpus.copy_of("z3-bf16-w3-subgroups", tmp_path)
    edit_shards(run, lambda _, each: each["optimizer_state_dict"]["state"][1]["step"].sub_(1))
    assert "`step` of parameter group 0" in refusal(run, tmp_path, 2).message


@pytest.mark.parametrize(
    ("case", "change", "words"),
    [
        ("z2-bf16-w3", lambda config: config["optimizer"].update(type="Muon"), "Muon"),
        ("z3-bf16-w3", lambda config: config["zero_optimization"].update(mics_shard_size=3), "MiCS"),
    ],
)
def test_settings(case, change, words, tmp_path):
    run = corpus.copy_of(case, tmp_path)
    edit_models(run, lambda saved: change(saved["ds_config"]))
    assert words in refusal(run, tmp_path, 2).message


def test_an_unknown_sub_group_size_must_be_given(tmp_path):
    run = corpus.copy_of("z3-bf16-w3-subgroups", tmp_path)
    edit_models(run, lambda saved: saved.update(ds_config="ds_config.json"))
    assert "--sub-group-size" in refusal(run, tmp_path, 2).hint
    resize(run, tmp_path / "out", 2, sub_group_size=20)
    assert table(tmp_path / "out") == table(run)


def test_round_robin_at_stage_1_of_a_release_that_ignored_it_must_be_given(tmp_path):
    run = corpus.copy_of("z2-bf16-w3-round-robin", tmp_path)
    edit_models(run, lambda saved: saved.update(ds_version="0.12.6"))
    assert "--no-round-robin" in refusal(run, tmp_path, 2, 1).hint
    assert "`round_robin_gradients` to false" in resize(run, tmp_path / "out", 2, 1, round_robin=False).notes[0]


def test_a_wholly_frozen_group_stays_at_stage_3(tmp_path):
    run = corpus.copy_of("z3-bf16-w3", tmp_path)
    edit_shards(run, lambda _, each: each["optimizer_state_dict"]["param_groups"].insert(0, {"lr": 1, "params": []}))
    assert "group 0 is wholly frozen" in refusal(run, tmp_path, 2, 2).message
    resize(run, tmp_path / "out", 2)
    shard = torch.load(corpus.only(tmp_path / "out", "*rank_1_*optim*"), weights_only=False)["optimizer_state_dict"]
    assert [group["params"] for group in shard["optimizer_state_dict"]["param_groups"]] == [[], [0]]


@pytest.mark.parametrize("options", [{"world_size": 0}, {"stage": 4}, {"sub_group_size": 0}])
def test_impossible_options(options, tmp_path):
    assert refusal(corpus.source("z2-bf16-w3"), tmp_path, error=CkptError, **options).kind == "usage"


@pytest.mark.parametrize(
    ("case", "pattern", "entry"),
    [
        ("z2-bf16-w3", "*rank_1_*optim*", "data/1"),
        ("z2-bf16-w3", "*rank_2_*optim*", "data/3"),
        ("z2-bf16-w3", "mp_rank*", "data/0"),
        ("z3-bf16-w3", "*rank_2_*optim*", "data/2"),
        ("pipe-z1-bf16-w4-pp2-dp2", "layer_03*", "data/1"),
        ("hf-lora-z3", "checkpoint-4/rng_state_1.pth", "data/0"),
    ],
)
def test_a_flipped_bit_is_not_given_a_fresh_checksum(case, pattern, entry, tmp_path):
    run = corpus.copy_of(case, tmp_path)
    path = corpus.only(run, pattern)
    corpus.flip_bit(path, corpus.entry_offset(path, entry))
    error = refusal(run, tmp_path, 4, error=DamagedError)
    assert (error.kind, error.path) == ("crc-mismatch", str(path))


def test_a_missing_rank(tmp_path):
    run = corpus.copy_of("z3-bf16-w3", tmp_path)
    corpus.only(run, "*rank_2_*model*").unlink()
    assert refusal(run, tmp_path, 2, error=DamagedError).kind == "missing-rank"


def test_shards_that_swapped_names(tmp_path):
    run = corpus.copy_of("z2-bf16-w4", tmp_path)
    one, other = (corpus.only(run, f"*rank_{rank}_*optim*") for rank in (1, 2))
    content = one.read_bytes()
    other.replace(one)
    other.write_bytes(content)
    for path in (one, other):
        corpus.edit(path, lambda _: None)  # saved again, they no longer record their own names
    assert "swapped" in refusal(run, tmp_path, 2).hint


@pytest.mark.parametrize(("case", "stage"), [("z2-bf16-w3", 2), ("z2-bf16-w3", 3), ("z3-bf16-w3", 2)])
def test_masters_that_are_not_finite_are_named(case, stage, tmp_path):
    def spoil(rank, optimizer):
        masters = optimizer.get("fp32_flat_groups") or optimizer["single_partition_of_fp32_groups"]
        masters[0].data[0] = masters[0].data[0] if rank else float("nan")

    run = corpus.copy_of(case, tmp_path)
    edit_shards(run, spoil)
    error = refusal(run, tmp_path, 2, stage, error=DamagedError)
    assert (error.kind, error.problems[0].tensors) == ("non-finite", ("embed.weight",))


@pytest.mark.parametrize("case", ["z0-fp32-w2", "z1-bf16-w2-frozen", "z2-bf16-w3-frozen"])
def test_weights_without_masters_must_be_finite_too(case, tmp_path):
    run = corpus.copy_of(case, tmp_path)
    edit_models(run, lambda saved: saved["module"]["embed.weight"][0].fill_(float("inf")))
    assert refusal(run, tmp_path, 4, error=DamagedError).problems[0].tensors == ("embed.weight",)


def test_uninitialised_padding_is_neither_damage_nor_carried(tmp_path):
    def spoil(rank, optimizer):
        if rank == 2:  # 133 elements over three ranks end in padding
            optimizer["fp32_flat_groups"][0].data[-1] = float("nan")

    run = corpus.copy_of("z3-bf16-w3", tmp_path)
    edit_shards(run, spoil)
    resize(run, tmp_path / "out", 3)
    shard = torch.load(corpus.only(tmp_path / "out", "*rank_2_*optim*"), weights_only=False)["optimizer_state_dict"]
    assert shard["fp32_flat_groups"][0][-1] == 0
