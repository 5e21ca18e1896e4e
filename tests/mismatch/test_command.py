import re
import shlex

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from support import corpus
from support.cli import ckpt
from support.small_models import Net, Stateful, names, saved

HERE = "support.small_models"


@pytest.fixture
def run(tmp_path):
    def run(checkpoint, model, *flags):
        model = model if isinstance(model, str) else saved(tmp_path / "model.pt", model)
        return ckpt("load-mismatch", saved(tmp_path / "checkpoint.pt", checkpoint), model, *flags)

    return run


def causes(result):
    return set(result.kinds("causes"))


def wrapped(module):
    return nn.ModuleDict({"module": module})


PAIRS = {
    "wrapper": lambda: (wrapped(Net()), Net()),
    "vocabulary": lambda: (Net(), Net(vocabulary=28)),
    "layer-count": lambda: (Net(depth=5), Net()),
    "shape": lambda: (Net(width=6), Net()),
    "transposed": lambda: (
        nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3, bias=False)),
        nn.Sequential(nn.Linear(2, 2), nn.Linear(3, 2, bias=False)),
    ),
    "head": lambda: (
        nn.ModuleDict({"body": Net(), "lm_head": nn.Linear(4, 9)}),
        nn.ModuleDict({"body": Net(), "classifier": nn.Linear(4, 2)}),
    ),
    "hollow": lambda: ({name: torch.empty(0) for name in Net().state_dict()}, Net()),
    "extra-state": lambda: (nn.Linear(2, 2), Stateful({"a": 1})),
}


@pytest.mark.parametrize("cause", PAIRS)
def test_keys_are_those_of_load_state_dict_and_the_cause_is_named(run, cause):
    checkpoint, model = PAIRS[cause]()
    state = checkpoint if isinstance(checkpoint, dict) else checkpoint.state_dict()
    result = run(state, model, "--json").expect(1)
    with pytest.raises(RuntimeError) as raised:
        model.load_state_dict(state)
    message = str(raised.value)
    for field in ("missing", "unexpected"):
        listed = re.search(rf"{field.title()} key\(s\) in state_dict: (.*)", message)
        assert set(names(result.json[field])) == set(re.findall('"(.*?)"', listed[1] if listed else ""))
    assert names(result.json["shape_mismatch"]) == re.findall(r"size mismatch for (\S+):", message)
    assert causes(result) == {cause}
    for flags in ((), ("--all",)):
        assert max(map(len, run(state, model, *flags).expect(1).out.split("(torch file)")[-1].splitlines())) <= 80


def test_json_fields(run):
    found = run(wrapped(Net(vocabulary=9).half()), Net(depth=4), "--auto-rename", "--json").expect(1).json
    assert found.keys() == {
        *("schema_version", "loads", "loads_strictly", "passed", "verdict", "checkpoint", "model", "coverage"),
        *("coverage_if_renamed", "min_coverage", "parameters", "loaded", "missing", "unexpected", "shape_mismatch"),
        *("dtype_mismatch", "causes", "suggested_renames", "applied_renames", "output", "resized", "filled"),
        *("dropped", "notes", "warnings"),
    }
    assert found["model"].keys() == {"path", "layout", "tag", "key"}
    assert found["missing"][0] == {
        "name": "layers.3.norm.weight",
        "shape": [4],
        "cause": "layer-count",
        "harmless": False,
    }
    assert found["shape_mismatch"][0] == {
        "name": "embed.weight",
        "checkpoint": [9, 4],
        "model": [20, 4],
        "cause": "vocabulary",
    }
    assert found["dtype_mismatch"][0] == {"name": "layers.0.norm.weight", "checkpoint": "float16", "model": "float32"}
    assert found["causes"][0].keys() == {"kind", "message", "hint", "harmless", "keys"}
    assert found["applied_renames"] == [
        {"flag": r"--rename '^module\.='", "rule": r"^module\.=", "cause": "wrapper", "keys": 38, "unambiguous": True}
    ]


def test_the_suggested_flag_can_be_pasted(run):
    sides = (wrapped(Net()), Net())
    (flag,) = re.findall(r"^ +(--rename .*)", run(*sides).expect(1).out, re.MULTILINE)
    assert run(*sides, *shlex.split(flag), "--json").expect(0).json["loads_strictly"]
    assert flag in run(*sides, "--auto-rename").expect(0).out


def test_what_a_rename_would_uncover_is_shown(run):
    assert "A resized vocabulary: 20 rows" in run(wrapped(Net()), Net(vocabulary=28)).expect(1).out


def test_coverage_counts_parameters_and_a_tie_once(run):
    checkpoint, model = Net(depth=2, tied=True), Net(tied=True)
    share = sum(each.numel() for each in checkpoint.parameters()) / sum(each.numel() for each in model.parameters())
    assert run(checkpoint, model, "--json").expect(1).json["coverage"] == share
    run(checkpoint, model, "--min-coverage", share).expect(0)
    run(checkpoint, model, "--min-coverage", share + 1e-6).expect(1)
    assert run(checkpoint, model, "--min-coverage", 95, "--json").expect(2).kinds("error") == ["usage"]


def test_nothing_matched_always_fails(run, tmp_path):
    run(wrapped(Net()), Net(), "--min-coverage", 0, "--fill", "--output", tmp_path / "out.pt").expect(1)
    assert not (tmp_path / "out.pt").exists()


def test_harmless_absences(run):
    model = nn.Sequential(Net(tied=True), nn.BatchNorm1d(2))
    state = model.state_dict()
    for name in ("0.lm_head.weight", "1.num_batches_tracked"):
        del state[name]
    result = run(state, model, "--json").expect(0)
    assert (causes(result), result.json["coverage"]) == ({"tied", "batch-counter"}, 1)
    assert not result.json["loads_strictly"]
    run(state, nn.Sequential(Net(), nn.BatchNorm1d(2))).expect(1)


def test_a_hollow_model(run):
    assert causes(run(Net(), PAIRS["hollow"]()[0], "--json").expect(1)) == {"hollow"}


def test_a_factory_costs_no_memory_and_its_prints_stay_off_stdout(run):
    result = run(nn.Sequential(nn.Linear(2, 2)), f"{HERE}:huge", "--json").expect(1)
    assert result.json["parameters"] == 70 * 10**9
    assert "building" in result.err


def test_a_factory_in_a_file(run, tmp_path):
    (tmp_path / "my model.py").write_text("import torch\ndef build():\n    return torch.nn.Linear(2, 3)\n")
    run(nn.Linear(2, 3), f"{tmp_path}/my model.py:build").expect(0)


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        (f"{HERE}:broken", "user-code"),
        (f"{HERE}:nothing", "not-found"),
        ("builtins:dict", "user-code"),
        ("no.py:f", "not-found"),
    ],
)
def test_a_bad_factory(run, model, kind):
    assert run(Net(), model, "--json").expect(2).kinds("error") == [kind]


def test_output_is_what_loads(run, tmp_path):
    checkpoint, out = Net(depth=4), tmp_path / "out.safetensors"
    run(wrapped(checkpoint), Net(vocabulary=28), "--auto-rename", "--output", out).expect(1)
    wanted = {name: t for name, t in checkpoint.state_dict().items() if re.match(r"layers\.[012]", name)}
    corpus.assert_same_bits(load_file(out), wanted)
    assert run(checkpoint, Net(), "--output", out, "--json").expect(2).kinds("error") == ["exists"]
    result = run(checkpoint, Net(), "--output", tmp_path / "model.pt", "--force", "--json")
    assert result.expect(2).kinds("error") == ["output-is-input"]


@pytest.mark.parametrize("sizes", [{"vocabulary": 28}, {"vocabulary": 9}, {"vocabulary": 9, "width": 6}, {"width": 2}])
def test_resize_copies_the_overlap(run, tmp_path, sizes):
    checkpoint, model, out = Net(), Net(**sizes).bfloat16(), tmp_path / "out.pt"
    run(checkpoint, model, "--resize", "--output", out).expect(0)
    wanted = {name: tensor.float() for name, tensor in model.state_dict().items()}
    for name, tensor in checkpoint.state_dict().items():
        corner = tuple(slice(min(pair)) for pair in zip(tensor.shape, wanted[name].shape, strict=True))
        wanted[name][corner] = tensor[corner]
    corpus.assert_same_bits(torch.load(out), wanted)


def test_fill_loads_strictly_and_does_not_undo_a_tied_weight(run, tmp_path):
    state, model, out = Net(depth=2).state_dict(), Net(tied=True), tmp_path / "out.safetensors"
    del state["lm_head.weight"]
    result = run(state, model, "--fill", "--output", out, "--json").expect(0)
    assert result.kinds("warnings") == ["filled"]
    assert result.json["coverage"] < 1
    wanted = model.state_dict() | state | {"lm_head.weight": state["embed.weight"]}
    corpus.assert_same_bits(load_file(out), wanted)
    model.load_state_dict(load_file(out))
    run(state, model, "--fill", "--output", out, "--force", "--min-coverage", 0.99).expect(1)


def test_fill_does_not_hide_a_rename(run, tmp_path):
    state = {name.replace("layers", "blocks"): tensor for name, tensor in Net().state_dict().items()}
    run(state, Net(), "--fill", "--output", tmp_path / "out.pt").expect(1)


@pytest.mark.parametrize("flag", ["--fill", "--resize"])
def test_a_model_without_values_supplies_none(run, tmp_path, flag):
    result = run(Net(vocabulary=9), f"{HERE}:Net", flag, "--output", tmp_path / "out.pt", "--json")
    assert result.expect(2).kinds("error") == ["no-values"]
    assert not (tmp_path / "out.pt").exists()
    run(Net(vocabulary=30), f"{HERE}:Net", "--resize", "--output", tmp_path / "out.pt").expect(0)


def test_post_process_comes_first_and_transposed_matrices_are_not_resized(run, tmp_path):
    model, out = nn.ModuleDict({"net": Net(), "kept": Stateful({"scale": torch.ones(2)})}), tmp_path / "out.pt"
    state = {name: t.T.contiguous() if name.endswith("up.weight") else t for name, t in model.state_dict().items()}
    assert run(state, model, "--resize", "--json").expect(1).json["resized"] == []
    run(state, model, "--post-process", f"{HERE}:transpose_up", "--output", out).expect(0)
    torch.testing.assert_close(dict(torch.load(out)), dict(model.state_dict()), rtol=0, atol=0)


def test_a_damaged_checkpoint(tmp_path):
    run = corpus.copy_of("z3-bf16-w3", tmp_path)
    model, shard = corpus.source("z3-bf16-w3"), corpus.only(run, "*rank_1*optim_states.pt")
    corpus.flip_master_bit(shard)
    assert ckpt("load-mismatch", run, model, "-o", tmp_path / "o.pt", "--json").expect(2).kinds("error") == [
        "crc-mismatch"
    ]
    shard.unlink()
    assert ckpt("load-mismatch", run, model, "--json").expect(2).kinds("error") == ["missing-rank"]
