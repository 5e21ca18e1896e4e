import math
import shlex

import pytest
import torch

import ckpt_cli
from support import corpus
from support.cli import ckpt, ckpt_process
from support.small_models import Net, names, saved


@pytest.fixture
def state():
    torch.manual_seed(0)
    return Net().state_dict()


@pytest.fixture
def run(tmp_path):
    def run(a, b, *flags):
        return ckpt("diff-state", saved(tmp_path / "a.pt", a), saved(tmp_path / "b.pt", b), *flags)

    return run


def kinds(result):
    return result.kinds("verdicts")


@pytest.mark.parametrize("case", corpus.cases("z3-bf16-w3", "z2-bf16-w3-tied", "moe-z1*", "hf-llama-z3", "dcp-tp*"))
def test_a_tag_equals_its_true_weights(case):
    result = ckpt("diff-state", corpus.source(case), corpus.CORPUS / case / "expected.safetensors", "--json")
    assert kinds(result.expect(0)) == ["identical"]
    assert result.json["compared"] == len(corpus.expected(case))


def test_json_fields(run, state):
    other = {f"module.{name}": tensor + 1 for name, tensor in state.items()}
    other |= {"module.embed.weight": torch.ones(21, 4).half()}
    found = run(state, other, "--json").expect(1).json
    statistics = {"max_abs", "rel_l2", "cosine", "changed_share", "numel", "non_finite_a", "non_finite_b"}
    assert found.keys() == {
        *("schema_version", "equal", "verdict", "verdicts", "a", "b", "compared", "only_in_a", "only_in_b"),
        *("shape_mismatch", "dtype_mismatch", "changed", "not_compared", "layers", "renames", "metadata"),
        *("not_checkable", "notes", "warnings"),
    }
    assert found["a"].keys() == {"path", "layout", "tag", "key"}
    assert found["verdicts"][0].keys() == {"kind", "message"}
    assert found["only_in_a"][0] == {"name": "embed.weight", "shape": [20, 4], "dtype": "float32", "renamed": True}
    assert found["changed"][0].keys() == {"name", "name_in_b", "state", *statistics}
    assert found["layers"][0].keys() == {"name", "tensors", "changed_tensors", *statistics}
    assert found["shape_mismatch"][0].keys() == {"name", "a", "b", "overlap"}
    assert found["dtype_mismatch"] == [{"name": "embed.weight", "a": "float32", "b": "float16"}]
    assert found["renames"][0].keys() == {"side", "rule", "flag", "cause", "keys", "unambiguous"}


@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.float16, "fp16")])
def test_rounding_is_recognised_on_either_side_and_after_widening(run, state, dtype, name):
    rounded = {key: tensor.to(dtype) for key, tensor in state.items()}
    assert run(state, rounded, "--json").expect(1).json["verdict"] == f"B is exactly A rounded to {name}."
    widened = {key: tensor.float() for key, tensor in rounded.items()}
    assert run(widened, state, "--json").expect(1).json["verdict"] == f"A is exactly B rounded to {name}."
    rounded["lm_head.weight"][-1, -1] *= 1.02
    assert "rounded" not in kinds(run(state, rounded, "--json"))


def test_dtypes_count_unless_ignored(run, state):
    narrow = {key: tensor.bfloat16() for key, tensor in state.items()}
    wide = {key: tensor.float() for key, tensor in narrow.items()}
    found = run(wide, narrow, "--json").expect(1).json
    assert (found["changed"], names(found["dtype_mismatch"])) == ([], list(state))
    run(wide, narrow, "--ignore-dtype").expect(0)
    run(state, narrow, "--ignore-dtype").expect(1)
    run(state, narrow, "--ignore-dtype", "--rtol", "0.004").expect(0)


@pytest.mark.parametrize("is_b_wrapped", [False, True])
def test_a_prefix_is_one_line_and_its_flag_works(run, state, is_b_wrapped):
    wrapped = {f"module.{key}": tensor for key, tensor in state.items()}
    sides = (state, wrapped) if is_b_wrapped else (wrapped, state)
    shown = run(*sides).expect(1).out
    assert shown.startswith("The same once `module.` is removed")
    assert "layers" not in shown.partition("Other names")[2]
    run(*sides, *shlex.split(run(*sides, "--json").json["renames"][0]["flag"])).expect(0)
    run(*sides, "--auto-rename").expect(0)
    run(*sides, "--strip-prefix", "module.").expect(0)
    wrapped["module.embed.weight"] = state["embed.weight"] + 1
    assert "The same" not in run(*sides, "--auto-rename").expect(1).out


def test_added_rows(run, state):
    grown = state | {"embed.weight": torch.cat([state["embed.weight"], torch.ones(8, 4)])}
    assert "8 rows were added to embed.weight, and the first 20 are unchanged." in run(state, grown).expect(1).out
    grown["embed.weight"][19, 3] += 1
    assert "8 rows were removed from embed.weight, and the first 20 changed too." in run(grown, state).out


def test_frozen_layers_are_named_and_the_largest_change_is_first(run, state):
    tuned = {key: tensor + 0.01 * key.startswith(("layers.2", "lm_head")) for key, tensor in state.items()}
    found = run(state, tuned, "--json").expect(1).json
    assert found["verdict"].endswith("layers.2, lm_head. These did not: embed, layers.{0..1}.")
    changes = [float(each["rel_l2"]) for each in found["changed"]]
    assert changes == sorted(changes, reverse=True)
    a, b = (torch.cat([t.flatten() for k, t in side.items() if k.startswith("layers.2")]) for side in (state, tuned))
    assert found["layers"][3]["rel_l2"] == pytest.approx(((a - b).norm() / a.norm()).item(), rel=1e-5)
    shown = run(state, tuned).out
    assert "layers.{0..1}  unchanged" in shown
    assert "█" in shown


def test_nan(run, state):
    spoilt = state | {"embed.weight": state["embed.weight"].index_fill(0, torch.tensor([1]), math.nan)}
    result = run(state, spoilt, "--atol", "1e9", "--json").expect(1)
    assert kinds(result)[0] == "non-finite"
    assert result.json["changed"][0]["non_finite_b"] == 4
    assert run(spoilt, spoilt, "--json").expect(0).kinds("warnings") == ["non-finite"]


def test_keys_only_reads_no_values(run, state):
    run(state, {key: tensor + 1 for key, tensor in state.items()}, "--keys-only").expect(0)
    run(state, state | {"embed.weight": torch.ones(1)}, "--keys-only").expect(1)
    assert names(run(state, state | {"x": torch.ones(1)}, "--keys-only", "--json").json["only_in_b"]) == ["x"]


def test_views_scalars_and_empty_tensors_compare_by_value(run):
    matrix = torch.arange(12.0).reshape(3, 4)
    rest = {"scalar": torch.tensor(2), "empty": torch.zeros(0, 3)}
    run({"w": matrix.T, **rest}, {"w": matrix.T.contiguous(), **rest}).expect(0)


def test_a_tie_on_one_side_hides_nothing(run, state):
    tied = state | {"lm_head.weight": state["embed.weight"]}
    assert names(run(tied, state, "--json").expect(1).json["changed"]) == ["lm_head.weight"]


def test_extra_state_is_compared_to_its_last_element(run, state):
    def with_state(last=0.0, raw=b"x" * 50):
        return state | {"_extra_state": {"amax": torch.tensor([0.0] * 99 + [last]), "raw": raw, "set": {"a", "b"}}}

    run(with_state(), with_state()).expect(0)
    for other in (with_state(last=1.0), with_state(raw=b"x" * 49 + b"y")):
        assert names(run(with_state(), other, "--json").expect(1).json["changed"]) == ["_extra_state"]


def test_what_has_no_values_is_never_called_equal(run, state):
    unread = state | {"x": torch.ones(2, device="meta")}
    assert names(run(unread, unread, "--json").expect(1).json["not_compared"]) == ["x"]
    hollow = {key: torch.empty(0) for key in state}
    assert run(hollow, hollow, "--json").expect(2).kinds("error") == ["hollow"]


def test_nothing_to_compare(run, state):
    assert run(state, state, "--exclude", "*", "--json").expect(2).kinds("error") == ["nothing-to-compare"]
    assert kinds(run(state, {"x": torch.ones(9)}, "--json").expect(1)) == ["disjoint"]
    assert run(state, state, "--optimizer", "--json").expect(2).kinds("error") == ["nothing-to-compare"]
    assert run(state, state, "--atol", "nan", "--json").expect(2).kinds("error") == ["usage"]
    assert ckpt("diff-state", "no-a", "no-b", "--json").expect(2).kinds("error") == ["not-found"] * 2


def test_corruption_is_not_a_difference(tmp_path):
    run = corpus.copy_of("z3-bf16-w3", tmp_path)
    corpus.flip_master_bit(corpus.only(run, "*rank_1*optim_states.pt"))
    assert ckpt("diff-state", run, corpus.source("z3-bf16-w3"), "--json").expect(2).kinds("error") == ["crc-mismatch"]


def test_moments_are_compared_by_name_across_stages_and_world_sizes():
    cases = ("z2-bf16-w4", "z3-bf16-w3")
    found = ckpt_cli.diff(*map(corpus.source, cases), optimizer=True)
    one, other = (corpus.expected(case, "expected_optim.safetensors") for case in cases)
    states = [each for each in found.compared if each.state]
    assert len(states) == len(one)
    for each in states:
        (key,) = (
            key
            for key in one
            if sorted(key.replace("/", ".").split(".")) == sorted(each.name.replace(":", ".").split("."))
        )
        assert each.max_abs == pytest.approx((one[key] - other[key]).abs().max().item(), rel=1e-6)


def test_only_a_moment_or_a_counter_differs(tmp_path):
    original, run = corpus.source("z2-bf16-w3"), corpus.copy_of("z2-bf16-w3", tmp_path)
    corpus.edit(
        corpus.only(run, "*pp_rank_0*optim_states.pt"),
        lambda shard: shard["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["exp_avg"][:1].add_(1),
    )
    corpus.edit(corpus.only(run, "*model_states.pt"), lambda model: model.update(global_samples=999))
    ckpt("diff-state", original, run).expect(0)
    (changed,) = ckpt("diff-state", original, run, "--optimizer", "--json").expect(1).json["changed"]
    assert (changed["state"], changed["max_abs"]) == ("exp_avg", pytest.approx(1))
    (changed,) = ckpt("diff-state", original, run, "--metadata", "--json").expect(1).json["metadata"]["changed"]
    assert (changed["name"], changed["b"]) == ("global_samples", 999)
    assert "global_samples" in ckpt("diff-state", original, run, "--metadata", "--optimizer", "--all").expect(1).out
    ckpt("diff-state", original, run, "--metadata", "--exclude", "global_samples").expect(0)


def test_two_tags_of_one_run():
    run = corpus.CORPUS / "hf-gpt2-tied-z2" / "ckpt"
    found = ckpt("diff-state", run, run, "--tag-a", "global_step2", "--json").expect(1).json
    assert (found["a"]["tag"], found["b"]["tag"]) == ("global_step2", "global_step4")


def test_neither_command_needs_torch():
    source, prelude = corpus.source("hf-llama-z3"), "import sys; sys.modules['torch'] = None"
    ckpt_process("diff-state", source, source, prelude=prelude).expect(0)
    ckpt_process("load-mismatch", source, source, prelude=prelude).expect(0)
    result = ckpt_process("load-mismatch", source, "some.module:factory", "--json", prelude=prelude)
    assert result.expect(2).kinds("error") == ["missing-extra"]
