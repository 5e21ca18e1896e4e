"""What `convert-zero` writes, under each of its flags."""

import json
import os
import struct

import pytest
import torch
from safetensors.torch import load_file

from support import corpus
from support.cli import ckpt, ckpt_process

TIED, BUFFERS = "z3-bf16-w2-tied", "z3-bf16-w3-buffers"
WITHOUT_OBJECTS = ("--accept", "extra-state-dropped")


def convert(case, out, *flags):
    return ckpt("convert-zero", corpus.source(case), out, "--no-fsync", *flags)


@pytest.mark.parametrize(("flag", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_dtype_changes_only_floating_weights(flag, dtype, tmp_path):
    for case in (BUFFERS, "z2-bf16-w2-extra-state"):
        convert(case, tmp_path / "out.safetensors", "--dtype", flag, "--force", *WITHOUT_OBJECTS).expect(0)
        wanted = {
            name: tensor.to(dtype) if tensor.is_floating_point() and "_extra_state" not in name else tensor
            for name, tensor in corpus.expected(case).items()
        }
        corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), wanted)


def test_safetensors_keeps_key_order_and_aligns_every_tensor(tmp_path):
    convert(BUFFERS, tmp_path / "out.safetensors", "--dtype", "bf16").expect(0)
    raw = (tmp_path / "out.safetensors").read_bytes()
    (length,) = struct.unpack_from("<Q", raw)
    header, tensors = json.loads(raw[8 : 8 + length]), load_file(tmp_path / "out.safetensors")
    assert header.pop("__metadata__").keys() == {"format", "ckpt_crc32"}
    saved = torch.load(corpus.only(corpus.source(BUFFERS), "zero_pp_rank_0*"), weights_only=True)
    assert list(header) == list(saved["module"])
    assert all(
        (8 + length + each["data_offsets"][0]) % tensors[name].element_size() == 0 for name, each in header.items()
    )


@pytest.mark.parametrize(
    ("flags", "index", "load"),
    [
        ([], "model.safetensors.index.json", load_file),
        (["--format", "torch"], "pytorch_model.bin.index.json", torch.load),
    ],
)
def test_sharded_folder(flags, index, load, tmp_path):
    report = convert(TIED, tmp_path / "out", "--max-shard-size", "700", "--json", *flags).expect(0).json
    listed = json.loads((tmp_path / "out" / index).read_text())
    shards = {name: load(tmp_path / "out" / name) for name in set(listed["weight_map"].values())}
    assert len(shards) > 2
    assert {each["path"]: each["bytes"] for each in report["files"]} == {
        str(path): path.stat().st_size for path in (tmp_path / "out").iterdir()
    }
    corpus.assert_same_bits(
        {key: shards[name][key] for key, name in listed["weight_map"].items()}, corpus.expected(TIED)
    )
    sizes = [sum({each.data_ptr(): each.nbytes for each in shard.values()}.values()) for shard in shards.values()]
    assert max(sizes) <= 700
    assert listed["metadata"]["total_size"] == sum(sizes)
    ckpt("convert-zero", tmp_path / "out", tmp_path / "back.safetensors").expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "back.safetensors"), corpus.expected(TIED))


def test_spellings_of_zero_to_fp32(tmp_path):
    flags = [
        "--safe_serialization",
        "--max_shard_size",
        "5GB",
        "--exclude_frozen_parameters",
        "-d",
        "-t",
        "global_step3",
    ]
    convert("z3-bf16-w3-frozen", tmp_path / "out", *flags).expect(0)
    frozen = corpus.facts("z3-bf16-w2-exclude-frozen")["not_stored"]
    wanted = {name: each for name, each in corpus.expected("z3-bf16-w3-frozen").items() if name not in frozen}
    corpus.assert_same_bits(load_file(tmp_path / "out" / "model.safetensors"), wanted)


def test_tied_names_can_be_dropped_and_survive_the_loss_of_their_first(tmp_path):
    convert(TIED, tmp_path / "dropped.safetensors", "--tied", "drop").expect(0)
    assert corpus.expected(TIED).keys() - load_file(tmp_path / "dropped.safetensors").keys() == {"head.weight"}
    convert(TIED, tmp_path / "head.pt", "--tied", "drop", "--include", "head.*").expect(0)
    corpus.assert_same_bits(torch.load(tmp_path / "head.pt"), {"head.weight": corpus.expected(TIED)["head.weight"]})


def test_keys_are_chosen_then_stripped_then_renamed(tmp_path):
    flags = ["--include", "layers.*", "--exclude", "*.mlp.*", "--exclude", "*bias", "--strip-prefix", "layers"]
    result = convert(TIED, tmp_path / "out.safetensors", *flags, "--rename", r"^(\d)\.norm=ln\1")
    result.expect(0)
    wanted = {f"ln{layer}.weight": corpus.expected(TIED)[f"layers.{layer}.norm.weight"] for layer in "01"}
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), wanted)


@pytest.mark.parametrize(
    ("flags", "kind"),
    [
        (["--rename", r"layers\.\d=layer"], "key-collision"),
        (["--include", "nothing"], "no-tensors"),
        (["--rename", "(=x"], "usage"),
        (["--rename", r"a=\2"], "usage"),
        (["--dtype", "int8"], "usage"),
        (["--format", "torch"], "usage"),
        (["--max-shard-size", "big"], "usage"),
        (["--tag", "nope"], "no-such-tag"),
    ],
)
def test_wrong_flags(flags, kind, tmp_path):
    assert convert(TIED, tmp_path / "out.safetensors", "--json", *flags).expect(2).kinds("error") == [kind]
    assert not list(tmp_path.iterdir())


def test_dry_run_tells_the_exact_sizes_and_writes_nothing(tmp_path):
    planned = convert(TIED, tmp_path / "new" / "out.pt", "--dry-run", "--json").expect(0).json
    assert "free" in convert(TIED, tmp_path / "new" / "out.pt", "--dry-run").expect(0).out
    assert not list(tmp_path.iterdir())
    convert(TIED, tmp_path / "new" / "out.pt").expect(0)
    assert planned["files"] == [
        {"path": str(tmp_path / "new" / "out.pt"), "bytes": (tmp_path / "new" / "out.pt").stat().st_size}
    ]
    assert planned["free_bytes"] > 0


def test_extra_state_is_kept_by_torch_and_named_by_safetensors(tmp_path):
    case, name = "z3-bf16-w2-extra-state", "extras.dict_state._extra_state"
    assert name in convert(case, tmp_path / "out.safetensors").expect(2).err
    assert convert(case, tmp_path / "out.pt").expect(0).err == ""
    saved = torch.load(corpus.only(corpus.source(case), "zero_pp_rank_0*"))["module"][name]
    kept = torch.load(tmp_path / "out.pt", weights_only=True)[name]
    assert (kept["recipe"], kept["history"].tolist()) == ("delayed", saved["history"].tolist())


def poke(run, value, where):
    def change(saved):
        saved["optimizer_state_dict"]["fp32_flat_groups"][0].data[where] = value

    corpus.edit(corpus.only(run, "bf16_zero_pp_rank_1*"), change)


@pytest.mark.parametrize(
    ("value", "dtype", "kind"),
    [(float("nan"), "fp32", "non-finite"), (-float("inf"), "bf16", "non-finite"), (1e6, "fp16", "overflow")],
)
@pytest.mark.parametrize("name", ["out.safetensors", "out.pt"])
def test_values_that_are_not_finite_are_named(value, dtype, kind, name, tmp_path):
    run = corpus.copy_of("z3-bf16-w2-resume", tmp_path)
    poke(run, value, 0)
    strict = ckpt("convert-zero", run, tmp_path / name, "--dtype", dtype, "--strict", "--json").expect(1)
    assert strict.kinds("warnings") == [kind]
    assert os.listdir(tmp_path) == ["run"]
    error = ckpt("convert-zero", run, tmp_path / name, "--dtype", dtype, "--json").expect(2).json["error"]
    assert (error["kind"], error["tensors"]) == (kind, [{"name": "embed.weight"}])
    assert os.listdir(tmp_path) == ["run"]


def test_padding_is_not_data(tmp_path):
    run = corpus.copy_of("z3-bf16-w2-resume", tmp_path)
    poke(run, float("nan"), 66)  # embed.weight has 133 elements, so rank 1's 67th is padding
    ckpt("convert-zero", run, tmp_path / "out.safetensors", "--strict").expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), corpus.expected("z3-bf16-w2-resume"))


def test_a_key_without_values_stops_the_conversion(tmp_path):
    result = convert("z3-bf16-w2-left-out", tmp_path / "out.pt").expect(2)
    assert all(words in result.err for words in ("layers.0.mlp.down_proj.weight", "--base", "--allow-missing"))
    assert "--base" in convert("z2-bf16-w2-exclude-frozen", tmp_path / "out.pt").expect(0).err


@pytest.mark.parametrize("case", ["z3-bf16-w2-left-out", "z2-bf16-w2-exclude-frozen", "z3-bf16-w2-exclude-frozen"])
def test_base_fills_only_what_was_never_saved(case, tmp_path):
    base = corpus.CORPUS / "z2-fp32-w2" / "expected.safetensors"
    convert(case, tmp_path / "out.safetensors", "--base", base, "--strict").expect(0)
    corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), load_file(base) | corpus.expected(case))


@pytest.mark.parametrize("name", ["out.safetensors", "out.ckpt", "folder"])
def test_converting_twice_gives_identical_bytes(name, tmp_path):
    for seed in "12":
        out = tmp_path / seed / name
        flags = ["--jobs", seed, *WITHOUT_OBJECTS, *(["--max-shard-size", "2KB"] if name == "folder" else [])]
        ckpt_process("convert-zero", corpus.source("lightning-z3"), out, *flags, env={"PYTHONHASHSEED": seed}).expect(0)
    assert corpus.snapshot(tmp_path / "1") == corpus.snapshot(tmp_path / "2")


def test_json_fields(tmp_path):
    report = convert(TIED, tmp_path / "out.pt", "--json").expect(0).json
    assert list(report) == [
        *("schema_version", "source", "layout", "tag", "key", "output", "format", "dtype", "dry_run", "files"),
        *("tensors", "parameters", "bytes", "free_bytes", "not_checkable", "merge", "quantization"),
        *("notes", "warnings"),
    ]
    assert (report["schema_version"], report["tensors"], report["parameters"]) == (2, 16, 519)
    error = convert(TIED, tmp_path / "out.pt", "--json").expect(2).json["error"]
    assert list(error) == ["kind", "path", "message", "hint", "tensors", "problems"]
