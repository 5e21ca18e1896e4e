"""The same key flags give the same keys in every command."""

import pytest
import torch

import ckpt_cli
from ckpt_cli.core.operations.all_tags import _flags
from ckpt_cli.core.options.exporting import ConvertOptions
from support import corpus, trainers

SOURCES = {
    "deepspeed": lambda: corpus.source("z2-bf16-w3"),
    "dcp": lambda: corpus.source("dcp-fsdp2-w2"),
    "megatron": lambda: trainers.run_of("megatron-ranks-qwen2"),
}
RULES = {
    "include": ({"include": "*.0.*"}, lambda name: name if ".0." in name else None),
    "exclude": ({"exclude": ["*bias", "*.1.*"]}, lambda name: None if name.endswith("bias") or ".1." in name else name),
    "globs before renames": (
        {"exclude": "*.weight", "rename": [r"\.bias$=.weight", "^=net."]},
        lambda name: None if name.endswith(".weight") else "net." + name.replace(".bias", ".weight"),
    ),
}


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("source", SOURCES)
def test_every_command_takes_the_same_keys(source, rules, tmp_path):
    path, (flags, new_name) = SOURCES[source](), RULES[rules]
    wanted = {new_name(name) for name in ckpt_cli.open_checkpoint(path).tensors} - {None}
    assert 0 < len(wanted) < len(ckpt_cli.open_checkpoint(path).tensors)
    ckpt_cli.convert(path, tmp_path / "one.pt", **flags)
    ckpt_cli.convert(path, tmp_path / "all/{tag}.pt", all_tags=True, **flags)
    ckpt_cli.average([path, path], output=tmp_path / "mean.pt", **flags)
    assert ckpt_cli.load_mismatch(path, tmp_path / "one.pt", output=tmp_path / "loaded.pt", **flags).passed
    outputs = list(tmp_path.rglob("*.pt"))
    assert len(outputs) >= 4
    states = list(map(torch.load, outputs))
    assert [{name for name in each if torch.is_tensor(each[name])} for each in states] == [wanted] * len(states)
    assert {each.name for each in ckpt_cli.inspect(path, **flags).tensors} == wanted
    assert {each.name for each in ckpt_cli.diff(path, path, **flags).compared} >= wanted


def test_globs_see_a_trainers_own_names_also_when_the_output_has_those_of_transformers(tmp_path):
    run, base = SOURCES["megatron"](), trainers.run_of("megatron-ranks-qwen2").parent / "base"
    with pytest.raises(ckpt_cli.CkptError) as refused:
        ckpt_cli.convert(run, tmp_path / "out", base=base, exclude="decoder.final_layernorm.*")
    assert "unused-rule" not in {each.kind for each in refused.value.problems}
    assert "norm" in str(refused.value)
    with pytest.raises(ckpt_cli.RefusedError) as refused:
        ckpt_cli.convert(run, tmp_path / "out", base=base, exclude="model.norm.*")
    assert refused.value.kind == "unused-rule"


def test_every_flag_that_shapes_an_output_is_in_what_all_tags_records(tmp_path):
    (tmp_path / "file").write_text("{}")
    leave_the_bytes = {
        "tag",
        "all_tags",
        "accept",
        "strict",
        "dry_run",
        "force",
        "no_fsync",
        "no_crc",
        "jobs",
        "readers",
    }
    values = {
        "dtype": "bf16",
        "max_shard_size": "1GB",
        "names": "hub",
        "tied": "drop",
        "set": "a=1",
        "quantize": "q8_0",
    }
    for flag in ConvertOptions.flags():
        if flag.shell_type and flag.name not in leave_the_bytes:
            value = values.get(flag.name, flag.shell_type is bool or str(tmp_path / "file"))
            assert _flags(ConvertOptions(**{flag.name: value})) != _flags(ConvertOptions()), flag.name
