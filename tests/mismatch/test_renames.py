import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckpt_cli.core.matching.renames import infer_renames, sure_pairs
from ckpt_cli.core.table.keys import KeyRules
from support.small_models import Net

SHAPES = {name: tuple(tensor.shape) for name, tensor in Net(depth=4).state_dict().items()}


def changed(*rules, shapes=SHAPES):
    return {KeyRules(rename=rules).new_name(name): shape for name, shape in shapes.items()}


def sure_rules(source, target):
    return [each.rule for each in infer_renames(source, target) if each.doubt is None]


CHANGES = [
    [r"^=module."],
    [r"^=module.module."],
    [r"^=_forward_module._orig_mod."],
    [r"^=base_model.model."],
    [r"(layers\.\d+)=\1._checkpoint_wrapped_module"],
    [r"(layers\.\d+)=\1._orig_mod", r"^=_orig_mod."],
    [r"(layers\.\d+)=\1._checkpoint_wrapped_module", r"^=module."],
    [r"^=backbone.net."],
    [r"^layers=blocks"],
    [r"\.mlp\.=.ffn."],
    [r"\.mlp\.=."],
    [r"\.attn\.=.attn.self."],
    [r"norm\.weight=norm.gamma"],
    [r"^layers=h", r"\.attn\.=.attention.", r"^=module.net."],
    [r"^embed=words"],
    [r"^=it's (odd)+."],
]


@pytest.mark.parametrize("rules", CHANGES, ids=str)
@pytest.mark.parametrize("is_reversed", [False, True])
def test_a_change_is_undone_exactly(rules, is_reversed):
    source, target = (SHAPES, changed(*rules)) if is_reversed else (changed(*rules), SHAPES)
    found = sure_rules(source, target)
    assert list(changed(*found, shapes=source)) == list(target)
    assert len(found) <= 4


@pytest.mark.parametrize(("change", "cause"), [("^=module.", "wrapper"), ("^=net.", "renamed")])
def test_cause(change, cause):
    for sides in ((changed(change), SHAPES), (SHAPES, changed(change))):
        assert [each.cause for each in infer_renames(*sides)] == [cause]


def test_a_models_own_module_segment_is_left_alone():
    target = changed(r"\.mlp\.=.module.")
    assert sure_rules(changed("^=module.", shapes=target), target) == [r"^module\.="]


@pytest.mark.parametrize("depth", [2, 300])
def test_two_copies_of_a_model_are_both_offered_and_neither_applied(depth):
    target = {f"layers.{n}.{name}": (4,) for n in range(depth) for name in ("a.weight", "b.weight", "b.bias")}
    found = infer_renames(changed("^=teacher.", shapes=target) | changed("^=student.", shapes=target), target)
    assert {each.rule for each in found} >= {r"^teacher\.=", r"^student\.="}
    assert sure_pairs(found) == {}


def test_names_that_only_their_likeness_tells_apart_are_offered_but_not_applied():
    target = changed("query=q_proj", r"\.key=.k_proj", "value=v_proj")
    found = infer_renames(SHAPES, target)
    assert sure_pairs(found) == {}
    assert list(changed(*(each.rule for each in found))) == list(target)


def test_a_head_that_happens_to_have_the_shape_is_not_applied():
    source = SHAPES | {"transform.weight": (4, 4), "projector.weight": (20, 4)}
    target = SHAPES | {"pre_classifier.weight": (4, 4), "classifier.weight": (2, 4)}
    assert sure_pairs(infer_renames(source, target)) == {}


def test_layers_are_not_shuffled_to_fill_a_gap():
    source = {name: shape for name, shape in SHAPES.items() if not name.startswith("layers.1")}
    target = {name: shape for name, shape in SHAPES.items() if not name.startswith("layers.3")} | {"x": (1,)}
    assert sure_pairs(infer_renames(source, target)) == {}


def test_a_rename_that_would_merge_keys_is_not_offered():
    source = {"module.a.weight": (1,), "module.b.weight": (2,), "a.weight": (1,)}
    for each in infer_renames(source, {"a.weight": (1,), "b.weight": (2,)}):
        assert len(changed(each.rule, shapes=source)) == 3


def test_unrelated_models_get_no_guesses():
    other = {f"conv{n}.kernel": (n, 7) for n in range(10)} | {"scale.weight": (20, 4)}
    assert infer_renames(SHAPES, other) == []


def test_many_keys():
    target = {
        f"layers.{n}.mlp.experts.{e}.{w}.weight": (2,) for n in range(40) for e in range(64) for w in ("w1", "w2")
    }
    assert sure_rules(changed(r"\.mlp\.=.moe.", shapes=target), target) == [r"\.moe\.=.mlp."]


_names = st.lists(st.sampled_from(["a", "b", "module", "0", "1", "x=y", "\\1", "", "w\n"]), min_size=1, max_size=4)
_tables = st.dictionaries(_names.map(".".join).filter(bool), st.sampled_from([(1,), (2,), None]), max_size=6)


@settings(max_examples=300)
@given(_tables, _tables)
def test_what_is_promised_is_what_the_flags_do(source, target):
    found = infer_renames(source, target)
    sure = [each.rule for each in found if each.doubt is None]
    for rename in found:
        rules = KeyRules(rename=sure if rename.doubt is None else [*sure, rename.rule])
        assert len(set(map(rules.new_name, source))) == len(source)
        assert all(rules.new_name(name) == name for name in source.keys() & target.keys())
        assert rename.pairs
        assert all(rules.new_name(old) == new and new in target for old, new in rename.pairs.items())
        assert re.compile(rename.edit.pattern).pattern == rename.rule.rpartition("=")[0]
