"""Real tags with one thing mixed, short or out of place. `scripts/mutate` lists the guards that no test misses."""

import shutil

import pytest
import torch

from ckpt_cli.core.containers.torch_reader import read_torch
from support import corpus
from support.cli import ckpt
from support.reading import opened

MODELS, SHARDS, SHARD_1 = "*mp_rank_00_model_states.pt", "*optim_states.pt", "*pp_rank_1_*optim_states.pt"
MODEL, MODEL_0, MODEL_1 = "mp_rank_00_model*", "zero_pp_rank_0_*model*", "zero_pp_rank_1_*model*"
INNER = "optimizer_state_dict"
FLATS, MASTERS = (INNER, "fp32_flat_groups"), (INNER, "single_partition_of_fp32_groups")
PLACES, EXPERT_GROUPS = (INNER, "param_slice_mappings", 1), ("optimizer", INNER, "param_groups")
MOE, PIPELINE, DIMENSIONS = "moe-z1-bf16-w2-ep2", "pipe-z1-bf16-w4-pp2-dp2", "checkpoint_parallel_dimensions"
AUTOEP_2, AUTOEP_3, AUTOEP_KEYS = "autoep-z2-bf16-w2-ep2", "autoep-z3-bf16-w4-ep2", ("ds_autoep_layers", "num_experts")


def matching(run, pattern):
    paths = sorted(run.rglob(pattern))
    assert paths
    return paths


def take(case, pattern="*.pt"):
    """Files of another save land in the tag."""
    return lambda run: [shutil.copy(each, run / "global_step3") for each in matching(corpus.source(case), pattern)]


def drop(pattern):
    return lambda run: [each.unlink() for each in matching(run, pattern)]


def cut(pattern):
    return lambda run: [each.write_bytes(each.read_bytes()[:-30]) for each in matching(run, pattern)]


def write(pattern, content):
    return lambda run: [each.write_bytes(content) for each in matching(run, pattern)]


def replace(pattern, content):
    return lambda run: [torch.save(content, each) for each in matching(run, pattern)]


def put(pattern, *path, to):
    """`to` is the value at `path` in each file, or a function of the old one."""

    def change(holder):
        for key in path[:-1]:
            holder = holder[key]
        holder[path[-1]] = to(holder[path[-1]]) if callable(to) else to

    return lambda run: [corpus.edit(each, change) for each in matching(run, pattern)]


def longer(flat):
    return torch.cat([flat, flat])


def shorter(flat):
    return flat[:-8].clone()


def of_another_run(module):
    return {name: each + 1 for name, each in module.items()}


def renamed(old, new):
    return lambda mapping: {name.replace(old, new): each for name, each in mapping.items()}


def deal(*experts):
    return put(MODEL, "ds_autoep_layers", 0, "expert_placement", "ranks", to=[{"experts": each} for each in experts])


def assert_refused(folder, kind, words, case, *damages):
    run = corpus.copy_of(case, folder)
    for damage in damages:
        damage(run)
    result = ckpt("convert-zero", run, folder / "out.pt", "--json").expect(2)
    assert result.kinds("error") == [kind]
    assert words in result.json["error"]["message"]
    assert not (folder / "out.pt").exists()


def rows(*table):
    return pytest.mark.parametrize("row", table, ids=lambda row: f"{row[2]}: {row[1]}")


@rows(
    ("mixed-stages", "two ZeRO stages", "z3-bf16-w3", take("z0-bf16-w2")),
    ("mixed-stages", "two ZeRO stages", "z3-bf16-w3", take("z2-fp32-w2")),
    ("mixed-stages", "of different stages", "z2-bf16-w3", take("z3-bf16-w3", SHARDS)),
    ("mixed-stages", "of different stages", "z3-bf16-w3", take("z2-bf16-w3", SHARD_1)),
    ("mixed-precision", "without `bf16_`", "z2-fp32-w2", take("z1-bf16-w2"), put(MODEL, "ds_config", to="ds.json")),
    ("mixed-saves", "different stages", "z2-bf16-w4", take("z1-bf16-w4", SHARD_1)),
    ("mixed-saves", "DeepSpeed versions", "z2-bf16-w3", take("old-0.16.9-z2", SHARD_1)),
    ("mixed-saves", "numbers of groups", "z2-bf16-w4", take("z2-bf16-w4-groups", SHARD_1)),
    ("mixed-saves", "different dtypes", "z2-bf16-w2-offload", take("z2-bf16-w2-bf16-masters", SHARD_1)),
    ("mixed-steps", "model files are from", "z3-bf16-w3-frozen", put(MODEL_1, "global_steps", to=2)),
    ("mixed-steps", "model-parallel ranks", "pipe-z0-fp32-w2-pp2", put("mp_rank_01*", "global_steps", to=2)),
    ("size-mismatch", "parameter groups, the shards", "z2-bf16-w4", take("z2-bf16-w4-groups", SHARDS)),
    ("size-mismatch", "sub-groups, the shards", "z3-bf16-w3", take("z3-bf16-w3-subgroups", SHARDS)),
    ("size-mismatch", "do not fit", "z2-bf16-w3", take("z2-bf16-w3-frozen", SHARDS)),
    ("size-mismatch", "in sub-group 0", "z3-bf16-w3-frozen", take("z3-bf16-w3", SHARD_1)),
    ("size-mismatch", "frozen parameter", "z3-bf16-w3-frozen", take("z3-bf16-w3", MODEL_1)),
)
def test_files_of_two_saves(row, tmp_path):
    assert_refused(tmp_path, *row)


@pytest.mark.parametrize("resize", [longer, shorter])
@rows(
    ("size-mismatch", "in sub-group 0", "z3-bf16-w3", SHARD_1, *FLATS, 0),
    ("size-mismatch", "over all ranks", "z2-bf16-w3", SHARD_1, *MASTERS, 0),
    ("size-mismatch", "flat tensor", "old-0.4.5-z3", SHARDS, *FLATS, 0),
    ("size-mismatch", "frozen parameter", "z3-bf16-w3-frozen", MODEL_1, "frozen_param_fragments", "norm.bias"),
    ("size-mismatch", "but the optimizer's has", "z2-bf16-w3", MODEL, "module", "norm.bias"),
)
def test_tensors_of_the_wrong_length(row, resize, tmp_path):
    assert_refused(tmp_path, *row[:3], put(*row[3:], to=resize))


@rows(
    ("truncated", "zip directory", "moe-z0-bf16-w2-ep2", cut("expp_rank_1*")),
    ("truncated", "zip directory", MOE, cut("layer_0_expert_3*")),
    ("truncated", "zip directory", "pipe-z0-fp32-w2-pp2", cut("layer_03*")),
    ("truncated", "zip directory", "z3-bf16-w3-frozen", cut(MODEL_1)),
    ("corrupt", "written by torch.save", "file-names/fast-z2-two-writers", write("*model_states*", b"<html>")),
    ("missing-expert", "expert files", MOE, put(MODEL, "num_experts", to=[10**6])),
    ("missing-layer", "layer files are missing", PIPELINE, drop("layer_*"), put(MODEL, DIMENSIONS, to=None)),
    ("missing-layer", "layer files are missing", PIPELINE, put(MODEL, DIMENSIONS, "tp_degree", to=3)),
    ("missing-layer", "no layer files", "pipe-z0-fp32-w2-pp2", drop("layer_*"), put("mp_*", "optimizer", to=None)),
    ("wrong-content", "model states", "z2-bf16-w3", replace(MODEL, {"weight": torch.ones(2)})),
    ("wrong-content", "optimizer shard", "z2-bf16-w3", replace(SHARD_1, [torch.ones(2)])),
    ("wrong-content", "optimizer shard", "z2-bf16-w3", replace(SHARD_1, {"weight": torch.ones(2)})),
    ("wrong-content", "master weights", "z2-bf16-w3", put(SHARD_1, *MASTERS, to=None)),
    ("wrong-content", "master weights", "z2-bf16-w3", put(SHARD_1, *MASTERS, to=[None])),
    ("wrong-content", "partition count", "z2-bf16-w3", put(SHARD_1, INNER, "partition_count", to=0)),
    ("wrong-content", "parameter's values", "universal-z2-bf16-w3", replace("norm.bias/fp32.pt", {})),
    ("size-mismatch", "expected 7 elements", "universal-z3-bf16-w2", replace("norm.bias/fp32.pt", torch.ones(8))),
    ("unnamed-masters", "at element 0", "z0-bf16-w1-fused", put(MODEL, "module", to=of_another_run)),
    (
        *("unexpected-structure", "only 1 of 2 expert ranks", AUTOEP_2),
        put(MODEL, "param_shapes", to=None),
        put(SHARD_1, *PLACES, to=renamed("experts.w3", "deepspeed_moe.experts.deepspeed_experts.0.w")),
    ),
)
def test_files_that_are_damaged_or_hold_something_else(row, tmp_path):
    assert_refused(tmp_path, *row)


def test_a_later_ranks_slice_is_checked_although_its_pickle_is_not_read(tmp_path):
    def shorten(run):
        for path in matching(run, "zero_pp_rank_*model*"):
            torch.save(torch.load(corpus.only(corpus.source("z3-bf16-w3-frozen"), MODEL_0), weights_only=False), path)
        fragment = read_torch(opened(path))["frozen_param_fragments"]["embed.weight"]
        corpus.rezip(path, {f"data/{fragment.storage.key}": b"12"})

    assert_refused(tmp_path, "corrupt", "shorter than its pickle says", "z3-bf16-w3-frozen", shorten)


@rows(
    ("datastates", "DataStates", "z2-bf16-w3", put(MODEL, "ds_config", "datastates_ckpt", to={"host_cache_size": 1})),
    ("no-parameter-order", "before 0.4.3", "old-0.4.5-z3", put(SHARDS, "param_shapes", to=None)),
    (
        *("no-parameter-order", "before 0.4.3", "old-0.4.5-z3"),
        put(MODELS, "ds_version", to="0.4.2"),
        put(SHARDS, INNER, INNER, "param_groups", to=lambda groups: [*groups, {"params": []}]),
    ),
    ("moe-layout", "no expert files", "z2-bf16-w4", put(SHARDS, INNER, "partition_count", to=[2, 4])),
    ("moe-layout", "no known expert", MOE, put(MODEL, "param_shapes", 1, to=renamed("deepspeed_", ""))),
    ("moe-layout", "unknown form", MOE, replace("layer_0_expert_3*", {"weight": torch.ones(2)})),
    ("moe-layout", "`ep_size`", "moe-z0-bf16-w2-ep2", put("expp*", *EXPERT_GROUPS, 0, "name", to="ep_size_1")),
    ("moe-layout", "not of experts", AUTOEP_3, *(put(MODELS, key, to=None) for key in AUTOEP_KEYS)),
    ("moe-layout", "not of experts", AUTOEP_3, put(MODELS, "param_shapes", 1, "other", to=(0,))),
    ("moe-layout", "evenly and in order", AUTOEP_2, deal([0, 2], [1, 3])),
    ("moe-layout", "evenly and in order", AUTOEP_2, deal([0], [1, 2, 3])),
    ("moe-layout", "together with", AUTOEP_2, put(MODEL, "folding", to={"tp_size": 2})),
    ("moe-layout", "together with", AUTOEP_2, take("pipe-z0-fp32-w2-pp2", "layer_*")),
    ("moe-layout", "together with", "tp-z1-bf16-w2-tp2", take(MOE, "layer_*")),
    ("moe-layout", "at stage 3", "z3-bf16-w3", take(MOE, "layer_*")),
    ("limit", "number of ranks", "old-0.16.9-z2", put(MODEL, "dp_world_size", to=2**40)),
)
def test_layouts_that_are_not_read(row, tmp_path):
    assert_refused(tmp_path, *row)


def test_swap_files_whose_rank_is_not_known(tmp_path):
    stand_in = torch.empty(0)
    stand_in.ds_id = "0_15"
    run = corpus.copy_of("z3-bf16-w2-nvme", tmp_path)
    put(SHARDS, *FLATS, 0, to=stand_in)(run)
    other = shutil.copytree(run, tmp_path / "other")
    assert ckpt("inspect", run, "--also", other, "--json").expect(2).kinds("error") == ["nvme-swap"]


def converted(folder, case, *damages):
    run = corpus.copy_of(case, folder)
    for damage in damages:
        damage(run)
    return ckpt("convert-zero", run, folder / "out.pt", "--json").expect(0)


def assert_noted(result, words):
    assert result.kinds("warnings") == []
    assert words in " ".join(result.json["notes"])


def test_ranks_of_an_earlier_wider_save_are_ignored_with_a_note(tmp_path):
    assert_noted(converted(tmp_path, "z1-bf16-w2", take("tp-z1-bf16-w2-tp2", "*mp_rank_01*")), "left over")
    corpus.assert_same_bits(torch.load(tmp_path / "out.pt"), corpus.expected("z1-bf16-w2"))


def test_steps_of_model_files_are_compared_even_if_no_weight_needs_them(tmp_path):
    run = corpus.copy_of("z3-bf16-w3", tmp_path)
    put(MODEL_1, "global_steps", to=2)(run)
    assert ckpt("inspect", run, "--verify", "--json").expect(1).kinds("problems") == ["mixed-steps"]


def test_16_bit_weights_without_an_optimizer_are_said_to_be_no_masters(tmp_path):
    assert_noted(converted(tmp_path, "z0-bf16-w2", put(MODEL, "optimizer", to=None)), "master")


def test_a_lost_expert_optimizer_is_noticed_where_no_group_has_a_name(tmp_path):
    unnamed = put("expp*", *EXPERT_GROUPS, 1, "name", to="experts")
    assert_noted(converted(tmp_path, "moe-z0-bf16-w2-ep2", unnamed, drop("expp_rank_1*")), "master")


def test_a_trained_parameter_that_the_module_lacks_is_kept_with_a_warning(tmp_path):
    hide = put(MODEL, "module", to=lambda module: {key: each for key, each in module.items() if key != "norm.bias"})
    assert converted(tmp_path, "z2-bf16-w3", hide).kinds("warnings") == ["not-in-module"]
    corpus.assert_same_bits(torch.load(tmp_path / "out.pt"), corpus.expected("z2-bf16-w3"))


def test_a_universal_pipeline_says_that_it_may_lack_frozen_weights(tmp_path):
    no_module = [put(MODEL, "module", to=None), put(MODEL, "buffer_names", to=[])]
    assert_noted(converted(tmp_path, "universal-z2-bf16-w3", *no_module), "holds no frozen parameters")


@pytest.mark.parametrize(
    ("name", "value", "is_damage"),
    [("scale", "-inf", False), ("scale", "inf", False), ("scale", "nan", True), ("embed.weight", "-inf", True)],
)
def test_inf_is_damage_in_a_frozen_weight_but_not_in_a_buffer(name, value, is_damage, tmp_path):
    run = corpus.copy_of("z2-bf16-w3-frozen", tmp_path)
    put(MODEL, "buffer_names", to=["scale"])(run)
    put(MODEL, "module", name, to=torch.tensor([1, float(value)]))(run)
    assert ckpt("inspect", run, "--verify", "--json").expect(is_damage).kinds("problems") == ["non-finite"] * is_damage
