"""A flag takes effect, or it is an error."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpt_cli
from support import corpus, whole_runs
from support.cli import ckpt
from support.hints import flag_in, follows
from support.refusals import SITUATIONS, Job

NAMES = ["model.fc.weight", "model_ema.fc.weight", "reward_head.weight"]


@pytest.fixture(autouse=True)
def files(here):
    for seed, file in enumerate(("a.safetensors", "b.safetensors", "base.safetensors")):
        save_file({name: torch.full((2, 2), float(seed)) for name in NAMES}, file)
    Path("rules.json").write_text('{"fc.weight": 0}')


CONVERT = "convert-zero a.safetensors out.safetensors"
AVERAGE = "average a.safetensors b.safetensors --output out.safetensors"
DIFF = "diff-state a.safetensors a.safetensors"


@pytest.mark.parametrize("command", [CONVERT, AVERAGE, DIFF, "inspect a.safetensors"])
@pytest.mark.parametrize("rule", ["--exclude head", "--strip-prefix mod", "--rename x=y", "--include * --include z"])
def test_a_rule_that_matches_nothing(command, rule):
    assert ckpt(*command.split(), *rule.split(), "--json").expect(2).kinds("error") == ["unused-rule"]
    assert not Path("out.safetensors").exists()


@follows
@pytest.mark.parametrize("typed", ["reward_head", "head"])
def test_the_glob_that_was_meant(typed):
    hint = Job("a.safetensors").run("--exclude", typed).expect(2).json["error"]["hint"]
    Job("a.safetensors").run(*flag_in(hint, "--exclude")).expect(0)
    assert sorted(load_file("out.safetensors")) == NAMES[:2]


@follows
def test_extra_state_left_out_as_the_hint_says():
    job = SITUATIONS["extra-state-dropped"]()
    job.run("--strict", *flag_in(job.run().expect(2).json["error"]["hint"], "--exclude")).expect(0)
    assert sorted(load_file(job.out)) == ["bias", "weight"]


@pytest.mark.parametrize("prefix", ["model", "model."])
def test_a_prefix_is_a_whole_part_of_a_name(prefix):
    Job("a.safetensors").run("--strip-prefix", prefix).expect(0)
    assert sorted(load_file("out.safetensors")) == ["fc.weight", *NAMES[1:]]


@pytest.mark.parametrize("out", ["model.ggml", "model.ONNX", "model.onnx", "model.tar.gz", "model.safetensor"])
def test_a_suffix_of_a_format_that_is_not_written(out):
    assert ".safetensors" in Job("a.safetensors", out).run().expect(2).json["error"]["hint"]
    assert not Path(out).exists()


@pytest.mark.parametrize("out", ["llama-3.1", "v1.5b", "model.final"])
def test_a_folder_may_have_a_dot_in_its_name(out):
    Job("a.safetensors", out).run().expect(0)
    assert sorted(load_file(f"{out}/model.safetensors")) == NAMES


@pytest.mark.parametrize(
    "command",
    [
        f"{CONVERT} --max-shard-size 1GB",
        f"{CONVERT} --adapter default",
        f"{CONVERT} --adapter-config rules.json",
        f"{CONVERT} --new-keys reward*",
        f"{CONVERT} --tp-rules rules.json",
        f"{CONVERT} --tag checkpoint-5",
        f"{CONVERT} --also .",
        f"{CONVERT} --side-file *.txt",
        f"{AVERAGE} --max-shard-size 1GB",
        f"{DIFF} --keys-only --atol 1",
        f"{DIFF} --force",
        f"{DIFF} --key x --key-a y --key-b z",
        "inspect a.safetensors --force",
        "convert-zero a.safetensors out --max-shard-size 0",
    ],
)
def test_a_flag_that_could_do_nothing(command):
    before = corpus.snapshot(Path())
    assert ckpt(*command.split(), "--json").expect(2).kinds("error") == ["usage"]
    assert corpus.snapshot(Path()) == before


@pytest.mark.parametrize("options", [{"tag": "global_step9"}, {"without_masters": True}, {"key": "ema"}], ids=str)
def test_an_open_checkpoint_cannot_be_chosen_from_again(options):
    table = ckpt_cli.open_checkpoint(corpus.source("z2-bf16-w2-three-tags"))
    for call in (lambda: ckpt_cli.convert(table, "out.pt", **options), lambda: ckpt_cli.diff(table, table, **options)):
        with pytest.raises(ckpt_cli.CkptError, match="open already"):
            call()


@pytest.mark.parametrize("command", [CONVERT, AVERAGE])
def test_a_key_that_is_left_out_does_not_come_back_from_the_base(command):
    ckpt(*command.split(), "--exclude", "reward_head.*", "--base", "base.safetensors", "--strict").expect(0)
    assert sorted(load_file("out.safetensors")) == NAMES[:2]


@pytest.mark.parametrize("command", ["inspect {0}", "convert-zero {0} out.pt", "diff-state {0} {0}"])
@pytest.mark.parametrize("source", ["a.safetensors", corpus.source("z0-fp32-w2")])
def test_without_masters_needs_masters(command, source):
    arguments = [each.format(source) for each in command.split()]
    assert ckpt(*arguments, "--without-masters", "--json").expect(2).kinds("error") == ["usage"]


def test_without_masters_takes_effect_if_one_side_or_save_has_masters():
    run = whole_runs.twice("z2-bf16-w3", Path())
    (tag,) = (run / "checkpoint-1").glob("global_step*")
    for shard in tag.glob("*optim_states.pt"):
        shard.unlink()
    ckpt("convert-zero", tag, "own.safetensors", "--without-masters").expect(0)
    ckpt("diff-state", "own.safetensors", run / "checkpoint-2", "--without-masters", "--ignore-dtype").expect(0)
    plain = whole_runs.trainer(Path("plain"), (3, 4))
    flags = ("{step}.pt", "--all-tags", "--without-masters", "--json")
    assert ckpt("convert-zero", plain, *flags).expect(2).kinds("error") == ["usage"]
    (plain / "checkpoint-3").rename(run / "checkpoint-3")
    report = ckpt("convert-zero", whole_runs.aged(run), *flags).expect(0).json
    assert [each["state"] for each in report["outputs"]] == ["written"] * 3
