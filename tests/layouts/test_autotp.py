"""Real AutoTP saves of several releases, from generators/make_autotp_cases.py: exact, or refused with a starter."""

import json

import pytest
import torch
from safetensors.torch import load_file

from support import corpus, starters
from support.cli import ckpt

QKV, GATE_UP = "layers.*.self_attn.qkv_proj.weight", "layers.*.mlp.gate_up_proj.weight"
LLAMA = [*(f"self_attn.{name}" for name in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
REFUSED = {
    "0.18.9-qkv-grouped": [QKV],
    "0.19.4-gate-up": [GATE_UP, GATE_UP.replace("weight", "bias")],
    "0.19.0-llama-tied": [f"model.layers.*.{layer}_proj.weight" for layer in LLAMA],  # a tp_plan leaves no record
}
STORED = sorted(path.name.removeprefix("autotp-") for path in (corpus.CORPUS / "tensor-parallel").glob("autotp-*"))


def stored(case):
    return f"tensor-parallel/autotp-{case}"


def convert(run, *flags):
    return ckpt("convert-zero", run, run.parent / "out.safetensors", "--json", *flags)


def edited(case, tmp_path, change, ranks="*"):
    """A copy, to be read --without-masters, whose model files `change` has altered."""
    run = corpus.copy_of(stored(case), tmp_path)
    for path in run.rglob(f"mp_rank_{ranks}_model_states.pt"):
        corpus.edit(path, change)
    return run


def asked(run):
    return starters.blanks(starters.printed(convert(run, "--without-masters").expect(2)))


@pytest.mark.parametrize("case", [case for case in STORED if case not in REFUSED])
def test_exact(case, tmp_path):
    convert(corpus.copy_of(stored(case), tmp_path), "--strict").expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), corpus.expected(stored(case)))


@pytest.mark.parametrize("case", REFUSED)
def test_a_starter_passes_only_when_completed(case, tmp_path):
    run, rules = corpus.copy_of(stored(case), tmp_path / "my $runs"), tmp_path / "my $runs" / "rules.yaml"
    result = convert(run).expect(2)
    starter = starters.printed(result)
    assert (result.kinds("error"), starters.blanks(starter)) == (["tp-rules-needed"], REFUSED[case])
    assert 'embed_tokens.weight": replicate' in starter

    rules.write_text(starter)
    assert f"still has TODO for {REFUSED[case][0]}" in convert(run, "--tp-rules", rules).expect(2).err
    rules.write_text("\n".join(line for line in starter.splitlines() if "TODO" not in line))
    assert convert(run, "--tp-rules", rules).expect(2).kinds("error") == ["tp-rules-needed"]
    assert not (run.parent / "out.safetensors").exists()

    answers = json.loads((corpus.CORPUS / stored(case) / "answers.json").read_text())
    assert json.dumps(answers[REFUSED[case][0].split(".")[-2]]).replace('"', "") in starter  # among the choices
    rules.write_text(starters.completed(starter, answers))
    convert(run, "--tp-rules", rules, "--strict").expect(0)
    corpus.assert_same_bits(load_file(run.parent / "out.safetensors"), corpus.expected(stored(case)))


@pytest.mark.parametrize("case", ["0.18.9-plain", "0.19.0-llama-tied"], ids=["biases", "unrecorded"])
def test_the_manuals_rules_for_llama(case, tmp_path):
    manual = (corpus.ROOT / "docs" / "tensor-parallel.md").read_text()
    (tmp_path / "rules.yaml").write_text(manual.partition("```yaml")[2].partition("```")[0])
    convert(corpus.copy_of(stored(case), tmp_path), "--tp-rules", tmp_path / "rules.yaml", "--strict").expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), corpus.expected(stored(case)))


@pytest.mark.parametrize("case", ["0.18.9-plain", "0.18.9-wrapped-specs", "0.19.4-gate-up"])
def test_an_embedding_whose_copies_drifted_is_not_taken_for_a_split_one(case, tmp_path):
    run = edited(case, tmp_path, lambda saved: saved["module"]["embed_tokens.weight"].add_(1), "01")
    (tmp_path / "rules.yaml").write_text('"*.gate_up_proj.*": {concat: 0, sub_parameters: 2}')
    result = convert(run, "--without-masters", "--tp-rules", tmp_path / "rules.yaml").expect(2)
    assert starters.blanks(starters.printed(result)) == ["embed_tokens.weight"]


@pytest.mark.parametrize("case", ["0.18.9-plain", "0.20.3-view-specs"])
def test_norms_that_drifted_are_all_named_at_once(case, tmp_path):
    names = [f"layers.{index}.norm.{leaf}" for index in range(2) for leaf in ("weight", "bias")]
    run = edited(case, tmp_path, lambda saved: [saved["module"][name].add_(1) for name in names], "01")
    result = convert(run, "--without-masters").expect(2)
    starter = starters.printed(result)
    assert result.kinds("error") == ["replicas-differ"]
    assert starters.blanks(starter) == ["layers.*.norm.weight", "layers.*.norm.bias"]
    (tmp_path / "rules.yaml").write_text(starters.completed(starter, {"norm": "first"}))
    convert(run, "--without-masters", "--tp-rules", tmp_path / "rules.yaml").expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), corpus.expected(stored(case)))


@pytest.mark.parametrize("values", [torch.zeros(4, 8), torch.arange(32).view(4, 8)], ids=["constant", "repeated"])
def test_equal_slices_of_a_layer_that_is_split_are_not_taken_for_copies(values, tmp_path):
    run = edited(
        "0.18.9-plain", tmp_path, lambda saved: saved["module"]["layers.0.self_attn.k_proj.weight"].copy_(values)
    )
    assert asked(run) == ["layers.0.self_attn.k_proj.weight", "layers.0.self_attn.k_proj.bias"]


@pytest.mark.parametrize("case", ["0.18.9-plain", "0.18.9-view-specs"])
@pytest.mark.parametrize(
    ("layer", "width"), [("mlp.gate", 8), ("self_attn.q_a_proj", 8), ("self_attn.relative_attention_bias", 8), ("x", 3)]
)
def test_a_matrix_that_differs_is_not_concatenated_unless_the_release_splits_it(case, layer, width, tmp_path):
    run = edited(
        case, tmp_path, lambda saved: saved["module"].update({f"layers.0.{layer}.weight": torch.rand(4, width)})
    )
    assert [pattern.replace("*", "0") for pattern in asked(run)] == [f"layers.0.{layer}.weight"]


def test_yuans_heads_are_not_taken_for_ranges(tmp_path):
    gate = {"layers.0.self_attn.lf_gate.conv1.weight": torch.ones(2, 2, 2, 1)}
    run = edited("0.18.9-plain", tmp_path, lambda saved: saved["module"].update(gate))
    assert {pattern.split(".")[3] for pattern in asked(run)} == {"v_proj", "o_proj"}


def test_a_record_of_other_names_settles_nothing_by_leaving_a_name_out(tmp_path):
    def renamed(saved):
        rows = saved["universal_checkpoint_info"]["parameter_with_row_parallelism_patterns"]
        rows[:] = [pattern.replace("o_proj", "out") for pattern in rows]

    assert "layers.*.self_attn.o_proj.weight" in asked(edited("0.19.6-qkv", tmp_path, renamed))


def test_without_its_config_the_policy_is_unknown(tmp_path):
    assert GATE_UP in asked(edited("0.18.9-gate-up", tmp_path, lambda saved: saved.update(ds_config="ds.json")))
