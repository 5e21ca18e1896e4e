"""Tensor-parallel slices: merged by recorded rules or the user's, and never by a guess."""

import json

import pytest
import torch
from safetensors.torch import load_file

from support import corpus, starters
from support.cli import ckpt

CASE = "tp-z2-bf16-w4-tp2-dp2"
RULES = '\ufeff# rules\r\n"*.up_proj.*": {concat: 0}\r\n"*.down_proj.weight":\r\n  concat: 1\r\n"*": replicate\r\n'


def without(case, tmp_path, *keys):
    run = corpus.copy_of(case, tmp_path)
    for path in run.rglob("*model_states.pt"):
        corpus.edit(
            path,
            lambda saved: [
                saved["universal_checkpoint_info"].pop(key) for key in keys or list(saved["universal_checkpoint_info"])
            ],
        )
    return run


def convert(run, rules=None):
    flags = []
    if rules is not None:
        (run.parent / "rules.yaml").write_bytes((rules if isinstance(rules, str) else json.dumps(rules)).encode())
        flags = ["--tp-rules", run.parent / "rules.yaml"]
    return ckpt("convert-zero", run, run.parent / "out.safetensors", "--json", *flags)


@pytest.mark.parametrize("case", corpus.cases("tp-*"))
def test_pattern_lists_alone_as_earlier_releases_record(case, tmp_path):
    convert(without(case, tmp_path, "affine_map")).expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), corpus.expected(case))


def test_without_rules_the_split_parameters_are_listed(tmp_path):
    run = without(CASE, tmp_path)
    error = convert(run).expect(2).json["error"]
    split, alike = error["message"].splitlines()[1:]
    assert ("layers.0.mlp.up_proj.weight" in split, "norm" in split, "norm.weight" in alike) == (True, False, True)
    assert "--tp-rules" in error["hint"]
    assert ckpt("inspect", run, "--json").expect(0).kinds("warnings") == ["tp-rules-needed"]
    convert(run, RULES).expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), corpus.expected(CASE))


@pytest.mark.parametrize(
    ("rules", "kind"),
    [
        ({"*": "replicate"}, "replicas-differ"),
        ({"*.up_proj.*": {"concat": 0}}, "tp-rules-needed"),
        ({"*": {"concat": 1}}, "bad-rules"),
        ({"*": {"concat": 0, "sub_parameters": 3}}, "bad-rules"),
        ({"*": "concatenate"}, "bad-rules"),
        ({"*": "TODO"}, "bad-rules"),
        ([], "bad-rules"),
        ("a: [", "bad-settings"),
    ],
)
def test_rules_that_do_not_fit(rules, kind, tmp_path):
    assert convert(without(CASE, tmp_path), rules).expect(2).json["error"]["kind"] == kind
    assert not (tmp_path / "out.safetensors").exists()


def saved_ranks(tmp_path, modules, info=None):
    (tmp_path / "run" / "tag").mkdir(parents=True)
    for rank, module in enumerate(modules):
        saved = {"module": module, "mp_world_size": len(modules), "universal_checkpoint_info": info}
        torch.save(saved, tmp_path / "run" / "tag" / f"mp_rank_{rank:02d}_model_states.pt")
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("shapes", "rule", "reason"),
    [
        ([(2, 3), (2, 4)], {"concat": 0}, "differ in a dimension other than 0"),
        ([(2, 3), (2, 3)], {"concat": 0, "sub_parameters": 3}, "cannot have 3 sub-parameters"),
        ([(2, 3), (3, 2)], "sum", "differ in shape"),
        ([(2, 3), (2, 3)], {"concat": 0, "rows": 5}, "does not have 5 rows"),
        ([(2, 3), (2, 3)], "TODO", "still has TODO"),
    ],
)
def test_a_rule_that_does_not_fit_says_why(shapes, rule, reason, tmp_path):
    run = saved_ranks(tmp_path, [{"weight": torch.randn(shape)} for shape in shapes])
    assert reason in convert(run, {"weight": rule}).expect(2).json["error"]["message"]


@pytest.mark.parametrize(
    ("shard_shape", "change", "reason"),
    [
        ([2, 2], {}, "not the recorded one"),
        ([2, 3], {"shape": [6]}, "not blocks of the whole"),
        ([2, 3], {"source": [0, [1, 2]]}, "not blocks of the whole"),
        ([2, 3], {"dest": [-1, [3, 1]]}, "outside the slice"),
        ([2, 3], {"dest": [1, [3, 1]]}, "outside the slice"),
    ],
)
def test_an_affine_map_that_does_not_fit_its_slices(shard_shape, change, reason, tmp_path):
    pieces = [{"shape": [2, 3], "source": [6 * rank, [3, 1]], "dest": [0, [3, 1]]} | change for rank in range(2)]
    ranks = {rank: {"shard_shape": shard_shape, "pieces": [piece]} for rank, piece in enumerate(pieces)}
    info = {"affine_map": {"version": 1, "params": {"^weight$": {"logical_shape": [4, 3], "ranks": ranks}}}}
    run = saved_ranks(tmp_path, [{"weight": torch.randn(2, 3)} for _ in ranks], info)
    assert reason in convert(run).expect(2).json["error"]["message"]


def test_a_key_that_only_a_later_rank_has_is_not_dropped(tmp_path):
    run = saved_ranks(tmp_path, [{"weight": torch.ones(2)}, {"weight": torch.ones(2), "bias": torch.ones(2)}])
    assert convert(run, {"*": {"concat": 0}}).expect(2).kinds("error") == ["mixed-saves"]


def megatron_like(tmp_path, info):
    """Three ranks' slices of each kind of parameter, and the whole ones."""
    q, k, v, dense, embed = (
        torch.randn(6, 4),
        torch.randn(3, 4),
        torch.randn(3, 4),
        torch.randn(4, 6),
        torch.randn(12, 2),
    )
    gate, up, parts = torch.randn(6, 2), torch.randn(6, 2), torch.randn(3, 4)
    (tmp_path / "run" / "tag").mkdir(parents=True)
    for rank in range(3):
        module = {
            "qkv": torch.cat([each.chunk(3)[rank] for each in (q, k, v)]),
            "gate_up": torch.cat([gate.chunk(3)[rank], up.chunk(3)[rank]]),
            "dense": dense.chunk(3, 1)[rank],
            "embed": embed.chunk(3)[rank],
            "norm": parts[rank],
        }
        saved = {"module": module, "mp_world_size": 3, "universal_checkpoint_info": info}
        torch.save(saved, tmp_path / "run" / "tag" / f"mp_rank_{rank:02d}_model_states.pt")
    whole = {"qkv": torch.cat([q, k, v]), "gate_up": torch.cat([gate, up]), "dense": dense, "embed": embed[:10]}
    return tmp_path / "run", whole, parts


@pytest.mark.parametrize(
    ("how", "combine"), [("sum", sum), ("average", lambda parts: sum(parts) / 3), ("first", lambda parts: parts[0])]
)
def test_every_form_of_user_rule(how, combine, tmp_path):
    run, whole, parts = megatron_like(tmp_path, None)
    rules = {"qkv": {"concat": 0, "sub_parameters": [6, 3, 3]}, "gate_up": {"concat": 0, "sub_parameters": 2}}
    convert(run, rules | {"dense": {"concat": -1}, "embed": {"concat": 0, "rows": 10}, "norm": how}).expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), whole | {"norm": combine(parts)})


def test_every_form_of_recorded_rule(tmp_path):
    info = {
        "parameter_with_sub_params": [{"patterns": ["q.v"], "shape": ((6, 3, 3), -1), "partition_dim": 0}],
        "parameter_with_2_sub_params_cat_dim_0": ["gate"],
        "parameter_with_row_parallelism_patterns": ["dense"],
        "parameter_to_average_patterns": ["n.*"],
        "vocabulary_parameter_patterns": ["embed"],
        "original_vocab_size": 10,
    }
    run, whole, parts = megatron_like(tmp_path, info)
    convert(run).expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), whole | {"norm": sum(parts) / 3})


def test_a_trainers_record_has_no_default(tmp_path):
    info = {"parameter_with_row_parallelism_patterns": ["dense"], "parameter_to_average_patterns": ["norm"]}
    run, whole, parts = megatron_like(
        tmp_path, info | {"vocabulary_parameter_patterns": ["e"], "original_vocab_size": 10}
    )
    starter = starters.printed(convert(run).expect(2))
    assert starters.blanks(starter) == ["qkv", "gate_up"]
    answers = {"qkv": {"concat": 0, "sub_parameters": [6, 3, 3]}, "gate_up": {"concat": 0, "sub_parameters": 2}}
    convert(run, starters.completed(starter, answers)).expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), whole | {"norm": sum(parts) / 3})


def test_a_starter_keeps_odd_names_apart_and_leaves_constants_open(tmp_path):
    split, same = torch.randn(4, 2), torch.randn(2)
    odd = 'a[1]*"\\: #\x1b\n\u00e9.0'
    (tmp_path / "run" / "tag").mkdir(parents=True)
    for rank in range(2):
        module = {"0.weight": same, "1.split.weight": split.chunk(2)[rank], "1.split.bias": torch.zeros(2), odd: -same}
        saved = {"module": {name: each.clone() for name, each in module.items()}, "mp_world_size": 2}
        torch.save(saved, tmp_path / "run" / "tag" / f"mp_rank_{rank:02d}_model_states.pt")
    starter = starters.printed(convert(tmp_path / "run").expect(2))
    assert starters.blanks(starter) == ["*.split.weight", "*.split.bias"]
    assert '"0.weight": replicate' in starter
    convert(tmp_path / "run", starters.completed(starter, {"split": {"concat": 0}})).expect(0)
    whole = {"0.weight": same, "1.split.weight": split, "1.split.bias": torch.zeros(4), odd: -same}
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), whole)


def test_affine_maps_agree_with_deepspeeds_own(tmp_path):
    from deepspeed.checkpoint.affine import replicated_map

    whole, described = torch.randn(5), replicated_map((5,), 3, scale=1 / 3)
    slices = {rank: described.extract(whole, rank) for rank in range(3)}
    info = {"affine_map": {"version": 1, "params": {"^bias$": described.to_dict()}}}
    convert(saved_ranks(tmp_path, [{"bias": piece} for piece in slices.values()], info)).expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), {"bias": described.rebuild(slices)})
