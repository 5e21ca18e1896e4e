"""Real GPT-NeoX saves. Their generator has shown that the expected weights, on one rank, give the two ranks' logits."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from support import corpus, starters
from support.cli import ckpt

BIASES = ["sequential.*.attention.dense.bias", "sequential.*.mlp.linear2.bias"]


def copy_of(case, tmp_path, configs=None):
    run = corpus.copy_of(f"tensor-parallel/neox-{case}", tmp_path)
    if configs is not None:
        shutil.rmtree(folder := corpus.only(run, "configs"))
        for name, text in configs.items():
            folder.mkdir(exist_ok=True)
            (folder / name).write_bytes(text.encode())
    return run


def convert(run, rules=None, *flags):
    if rules is not None:
        (run.parent / "rules.yaml").write_text(rules)
        flags = [*flags, "--tp-rules", run.parent / "rules.yaml"]
    return ckpt("convert-zero", run, run.parent / "out.safetensors", *flags)


def assert_exact(case, tmp_path):
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), corpus.expected(f"tensor-parallel/neox-{case}"))


@pytest.mark.parametrize(
    ("case", "said"),
    [
        ("serial", "taken once, as gpt_j_residual is off"),
        ("gpt-j", "summed, as gpt_j_residual is on"),
        ("gpt-j-gated", "The MLP is gated"),
        ("alibi", "GPT-NeoX's rules"),
    ],
)
def test_the_tags_configs_choose_the_rules(case, said, tmp_path):
    assert said in " ".join(convert(copy_of(case, tmp_path), None, "--strict").expect(0).err.split())
    assert_exact(case, tmp_path)


@pytest.mark.parametrize(
    "configs",
    [
        {"a.yml": '{\n  # 20B\n  "gpt-j-residual": true,\n  "lr": 1.0e-4,\n}'},
        {"a.yml": "\ufeffgpt_j_residual: Yes\r\n", "local.yml": '{"data_path": "x"}', ".a.yml.swp": "\0"},
        {"a.yml": "gpt_j_residual: false\ngpt_j_residual: True\nhidden_size: 8\noptimizer: {gpt_j_residual: false}"},
    ],
)
def test_configs_are_read_as_gpt_neox_reads_them(configs, tmp_path):
    convert(copy_of("gpt-j", tmp_path, configs)).expect(0)
    assert_exact("gpt-j", tmp_path)


@pytest.mark.parametrize(
    ("configs", "reason"),
    [
        ({}, "has no configs"),
        ({"a.yml": "{}", "b.yml": "a: ["}, "'b.yml' cannot be read"),
        ({"a.yml": ""}, "cannot be read"),
        ({"a.yml": "<<: {gpt_j_residual: true}"}, "cannot be read"),
        ({"a.yml": "gpt-j-residual: true", "b.yml": "gpt_j_residual: false"}, "contradict"),
        ({"a.yml": "gpt_j_residual: 2"}, "neither true nor false"),
        ({"a.yml": "hidden-size: 512"}, "another model"),
        ({"a.yml": "te_rowparallel: true"}, "Transformer Engine"),
    ],
)
def test_biases_are_asked_for_when_the_configs_do_not_tell(configs, reason, tmp_path):
    run = copy_of("gpt-j", tmp_path, configs)
    starter = starters.printed(convert(run).expect(2))
    assert (starters.blanks(starter), reason in starter) == (BIASES, True)
    convert(run, starters.completed(starter, {"bias": "sum"})).expect(0)
    assert_exact("gpt-j", tmp_path)


def test_grouped_queries_are_asked_for(tmp_path):
    run = copy_of("grouped", tmp_path)
    starter = starters.printed(convert(run).expect(2))
    assert starters.blanks(starter) == [f"sequential.*.attention.query_key_value.{leaf}" for leaf in ("weight", "bias")]
    assert "{concat: 0, sub_parameters: [8, 4, 4]}" in starter
    convert(run, starters.completed(starter, {"query_key_value": {"concat": 0, "sub_parameters": [8, 4, 4]}})).expect(0)
    assert_exact("grouped", tmp_path)


def test_the_users_rules_win(tmp_path):
    said = convert(copy_of("gpt-j", tmp_path), '"*.dense.bias": first\n"*.linear2.bias": first').expect(0).err
    assert ("--tp-rules" in said, "summed" in said) == (True, False)
    summed = corpus.expected("tensor-parallel/neox-gpt-j")
    halved = {name: each / 2 for name, each in summed.items() if name.endswith((".dense.bias", ".linear2.bias"))}
    assert len(halved) == 2
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), summed | halved)


@pytest.mark.parametrize("layer", ["attention.qk_layernorm", "sgu.norm", "mlp.experts.mlp.w1"])
def test_other_layers_are_asked_for(layer, tmp_path):
    run = copy_of("serial", tmp_path)
    for path in run.rglob("*model_states.pt"):
        corpus.edit(path, lambda saved: saved["module"].update({f"sequential.2.{layer}.weight": torch.rand(2, 2)}))
    assert starters.blanks(starters.printed(convert(run).expect(2))) == [f"sequential.*.{layer}.weight"]


def test_the_mlps_earlier_names(tmp_path):
    def earlier(name):
        return name.replace("linear1", "dense_h_to_4h").replace("linear2", "dense_4h_to_h")

    def rename(saved):
        for names in (saved["module"], *saved["param_shapes"]):
            for name in list(names):
                names[earlier(name)] = names.pop(name)

    run = copy_of("gpt-j-gated", tmp_path)
    for path in run.rglob("*model_states.pt"):
        corpus.edit(path, rename)
    convert(run, None, "--without-masters").expect(0)
    expected = {earlier(name): each for name, each in corpus.expected("tensor-parallel/neox-gpt-j-gated").items()}
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), expected)
