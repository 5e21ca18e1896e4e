"""Nested files, sharded folders, hollow saves and distributed checkpoints written in one process."""

import json
import shlex

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from support import corpus
from support.cli import ckpt

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

WEIGHTS = {"model.weight": torch.ones(2, 2), "module.bias": torch.zeros(2)}
OTHER = {name: each + 1 for name, each in WEIGHTS.items()}
OPTIMIZER = {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": [{"lr": 0.1}]}


def convert(content, tmp_path, *flags):
    torch.save(content, tmp_path / "in.safetensors")  # judged by content, not by suffix
    return ckpt("convert-zero", tmp_path / "in.safetensors", tmp_path / "out.pt", "--json", *flags)


@pytest.mark.parametrize(
    ("content", "flags", "key"),
    [
        (WEIGHTS, [], None),
        *(
            ({name: WEIGHTS, "optimizer": OPTIMIZER, "loss": torch.ones(())}, [], name)
            for name in ("state_dict", "model", "module", "model_state_dict")
        ),
        ({"run": {"best": {"model": WEIGHTS}}, "epoch": 3}, [], "run.best.model"),
        ({"net": WEIGHTS, "optim": OPTIMIZER}, [], "net"),
        ({"model": WEIGHTS, "ema": {"module": OTHER}}, [], "model"),
        ({"model": OTHER, "ema": {"module": WEIGHTS}}, ["--key", "ema.module"], "ema.module"),
        ({"model": OTHER, "ema": {"module": WEIGHTS}}, ["--key", "ema"], "ema.module"),
        ({"models": [OTHER, WEIGHTS]}, ["--key", "models.1"], "models.1"),
        (
            {
                "state_dict": {
                    f"{side}.{name}": each
                    for side, part in (("a", WEIGHTS), ("b", OTHER))
                    for name, each in part.items()
                }
            },
            ["--key", "state_dict.a"],
            "state_dict.a",
        ),
    ],
)
def test_weights_are_found(content, flags, key, tmp_path):
    report = convert(content, tmp_path, *flags).expect(0).json
    corpus.assert_same_bits(torch.load(tmp_path / "out.pt"), WEIGHTS)
    assert report["key"] == key
    assert key is None or key in report["notes"][0]


@pytest.mark.parametrize(
    ("content", "flags", "kind", "words"),
    [
        (
            {"gen": {"state_dict": WEIGHTS}, "disc": {"state_dict": OTHER}},
            [],
            "ambiguous-key",
            ["gen.state_dict", "disc.state_dict", "--key"],
        ),
        ({"student": WEIGHTS, "teacher": OTHER}, [], "ambiguous-key", ["student", "teacher"]),
        ({"model": WEIGHTS}, ["--key", "ema"], "no-such-key", ["model"]),
        ({"optimizer": OPTIMIZER}, [], "no-weights", []),
        (torch.nn.Linear(2, 2), [], "no-weights", ["Linear", "state_dict()"]),
    ],
)
def test_unclear_files_are_refused(content, flags, kind, words, tmp_path):
    result = convert(content, tmp_path, *flags).expect(2)
    assert result.kinds("error") == [kind]
    assert all(word in result.err for word in words)


def test_a_lone_model_file_gives_its_own_copy_and_says_so(tmp_path):
    lone = tmp_path / "mp_rank_00_model_states.pt"
    lone.write_bytes(corpus.only(corpus.source("z2-bf16-w3"), lone.name).read_bytes())
    (tmp_path / "notes.txt").write_text("not a tag folder")
    result = ckpt("convert-zero", lone, tmp_path / "out.pt", "--key", "module", "--json").expect(0)
    assert result.says("not the fp32 masters")
    corpus.assert_same_bits(
        torch.load(tmp_path / "out.pt"), {k: v.float() for k, v in torch.load(lone)["module"].items()}
    )


@pytest.fixture
def sharded(tmp_path):
    ckpt("convert-zero", corpus.source("z2-bf16-w3"), tmp_path / "model", "--max-shard-size", "1KB").expect(0)
    return tmp_path / "model"


def test_an_index_may_have_a_bom_and_must_be_utf_8(sharded):
    index = sharded / "model.safetensors.index.json"
    text = index.read_text()
    index.write_text(text, "utf-8-sig")
    ckpt("diff-state", sharded, corpus.source("z2-bf16-w3")).expect(0)
    index.write_text(text, "utf-16")
    assert "is not UTF-8 text" in ckpt("diff-state", sharded, sharded, "--json").expect(2).json["error"]["message"]


def test_a_folder_of_links_as_in_the_hugging_face_cache(sharded, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for number, path in enumerate(list(sharded.iterdir())):
        (tmp_path / "snapshot" / path.name).symlink_to(f"../blob{number}")
        path.rename(tmp_path / f"blob{number}")
    for path in (tmp_path / "snapshot", tmp_path / "snapshot" / "model.safetensors.index.json"):
        ckpt("convert-zero", path, tmp_path / "out.pt", "--force").expect(0)
        corpus.assert_same_bits(torch.load(tmp_path / "out.pt"), corpus.expected("z2-bf16-w3"))


@pytest.mark.parametrize(
    ("target", "kind"),
    [
        ("gone.safetensors", "missing-shard"),
        ("model-00002-of-00003.safetensors", "missing-tensor"),
        ("../outside.safetensors", "unsafe-path"),
        ("/elsewhere/model.safetensors", "unsafe-path"),
        ("..\\outside.safetensors", "unsafe-path"),
        (7, "corrupt"),
    ],
)
def test_index_that_lies(target, kind, sharded):
    save_file({"embed.weight": torch.ones(1)}, sharded.parent / "outside.safetensors")
    path = sharded / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    index["weight_map"]["embed.weight"] = target
    path.write_text(json.dumps(index))
    assert ckpt("inspect", sharded, "--json").expect(1).kinds("problems") == [kind]


@pytest.mark.parametrize("weight_map", [{}, ["embed.weight"]])
def test_an_index_without_a_map(weight_map, sharded):
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert "expected a `weight_map`" in ckpt("inspect", sharded, "--json").expect(1).json["problems"][0]["message"]


def test_a_tensor_that_the_index_omits_is_named(sharded):
    path = sharded / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    name, _ = index["weight_map"].popitem()
    path.write_text(json.dumps(index))
    (warning,) = ckpt("inspect", sharded, "--json").expect(0).json["warnings"]
    assert (warning["kind"], name in warning["message"]) == ("not-in-index", True)


def test_a_plain_file_cannot_say_what_was_frozen(tmp_path):
    torch.save(WEIGHTS, tmp_path / "in.pt")
    result = ckpt("convert-zero", tmp_path / "in.pt", tmp_path / "out.pt", "--exclude_frozen_parameters", "--json")
    assert result.expect(0).kinds("warnings") == ["frozen-unknown"]
    corpus.assert_same_bits(torch.load(tmp_path / "out.pt"), WEIGHTS)


def test_shards_without_their_index(sharded):
    assert ckpt("inspect", corpus.only(sharded, "*-00001-*"), "--json").expect(0).kinds("warnings") == ["one-shard"]
    (sharded / "model.safetensors.index.json").unlink()
    assert ckpt("inspect", sharded, "--json").expect(1).kinds("problems") == ["missing-index"]


def test_hollow_save_gets_one_diagnosis_and_the_command_that_rebuilds_it(tmp_path):
    run = corpus.copy_of("hf-llama-z3", tmp_path)
    truth = corpus.expected("hf-llama-z3")
    save_file(
        {name: each if each.dim() == 1 else torch.empty(0) for name, each in truth.items()}, run / "model.safetensors"
    )
    (problem,) = ckpt("inspect", run / "model.safetensors", "--json").expect(1).json["problems"]
    assert problem["kind"] == "hollow"
    assert ckpt("inspect", run, "--json").expect(0).kinds("warnings") == ["hollow"]
    assert ckpt("convert-zero", run / "model.safetensors", tmp_path / "out.pt", "--json").expect(2).kinds("error") == [
        "hollow"
    ]
    ckpt(*shlex.split(problem["hint"].partition("`ckpt ")[2].rstrip("`"))).expect(0)
    corpus.assert_same_bits(load_file(run / "rebuilt" / "model.safetensors"), truth)


def test_a_model_may_own_an_empty_tensor(tmp_path):
    convert(WEIGHTS | {"device_marker": torch.empty(0)}, tmp_path, "--strict").expect(0)


def test_distributed_checkpoint_keeps_a_models_own_prefix_and_its_extra_state(tmp_path):
    weights = WEIGHTS | {"empty": torch.empty(0, 2), "count": torch.tensor(3), "flipped": torch.randn(3, 5).t()}
    state = weights | {"layer._extra_state": {"recipe": "delayed", "amax": [torch.ones(2)]}}
    dcp.save(state, checkpoint_id=tmp_path / "bare")
    dcp.save({"app": {"model": state, "ema": OTHER, "step": 7}}, checkpoint_id=tmp_path / "nested")
    for name in ("bare", "nested"):
        ckpt("convert-zero", tmp_path / name, tmp_path / f"{name}.pt").expect(0)
        loaded = torch.load(tmp_path / f"{name}.pt")
        extra = loaded.pop("layer._extra_state")
        assert (extra["recipe"], extra["amax"][0].tolist()) == ("delayed", [1, 1])
        corpus.assert_same_bits(loaded, weights)
    assert ckpt("inspect", tmp_path / "nested", "--json").json["client_state"]["app"]["step"] == 7
    ckpt("convert-zero", tmp_path / "nested", tmp_path / "ema.pt", "--key", "app.ema").expect(0)
    corpus.assert_same_bits(torch.load(tmp_path / "ema.pt"), OTHER)


def test_metadata_cannot_lead_outside(tmp_path):
    run = corpus.copy_of("dcp-fsdp2-w2", tmp_path)
    (run / "__1_0.distcp").rename(tmp_path / "10.distcp")
    (run / ".metadata").write_bytes((run / ".metadata").read_bytes().replace(b"__1_0.distcp", b"../10.distcp"))
    assert ckpt("inspect", run, "--json").expect(1).kinds("problems") == ["unsafe-path"]
