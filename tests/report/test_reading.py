"""How results, messages and help fit a terminal."""

import io
import re
import shutil

import pytest
import torch
import typer
from safetensors.torch import save_file

from ckpt_cli.commands.app import app
from ckpt_cli.commands.document import Message
from ckpt_cli.commands.render.terminal import Terminal
from support import corpus
from support.cli import ckpt

PREFIX = "base_model.model.model.language_model"
LEAVES = ["self_attn.q_proj.lora_A.default.weight", "post_attention_layernorm.weight", "mlp.experts.0.down_proj.weight"]
COMMANDS = typer.main.get_command(app).commands


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [f"{PREFIX}.layers.{layer}.{leaf}" for layer in range(32) for leaf in LEAVES]
    a = {name: torch.randn(8, 8, generator=torch.manual_seed(at)) / 50 for at, name in enumerate(names)}
    b = {name: tensor * (1 + at % 5) for at, (name, tensor) in enumerate(a.items())}
    save_file(a, "a.safetensors")
    save_file(b | {names[0]: torch.ones(11008, 8), f"{names[1]}_scale_inverse": torch.ones(2)}, "b.safetensors")
    return {part for name in [*names, "weight_scale_inverse"] for part in name.split(".")}


@pytest.mark.parametrize("width", [80, 160])
@pytest.mark.parametrize("flags", ["", "--all"])
@pytest.mark.parametrize(
    "line",
    [
        "inspect a.safetensors --tensors --stats",
        "diff-state a.safetensors b.safetensors",
        "load-mismatch a.safetensors b.safetensors",
    ],
)
def test_views_fit_and_names_break_only_at_dots(models, line, flags, width, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    shown = ckpt(*line.split(), *flags.split()).out
    assert max(map(len, shown.splitlines())) <= width
    found = set(re.findall(r"[A-Za-z]*_\w*", shown))
    assert {"base_model", "language_model"} <= found <= models
    assert not re.search(r"\{[^}\n]*$", shown, re.MULTILINE)


class Screen(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def narrow(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "40")


@pytest.mark.usefixtures("narrow")
def test_a_message_wraps_around_what_is_pasted():
    path, command = "/data/my first run/step.1/" + "x" * 30, "`ckpt restore 'my first run' --to other --world-size 4`"
    rule = "'layers.*.attention.query_key_value.weight': {concatenate: 0, parts: 3}"
    for padding in range(12):
        text = f"{'so ' * padding}the file {path} is cut short, and {command} gives another. Save this:\n{rule}"
        lines = Terminal(Screen(), ["my first run/"]).text([Message("hint:", text)]).splitlines()
        assert [line.strip() for line in lines if len(line) > 40] == [path, command, rule]
        assert " ".join(lines).split() == f"hint: {text}".split()
    assert Terminal(io.StringIO()).text([Message("hint:", text)]) == f"hint: {text}\n".replace("\n'", "\n  '")


@pytest.mark.usefixtures("narrow")
def test_errors_wrap_on_a_terminal_and_nowhere_else(tmp_path, monkeypatch):
    run = shutil.copytree(corpus.source("z2-bf16-w2-three-tags"), tmp_path / "a run of mine")
    corpus.only(run / "global_step10", "*rank_1*").write_bytes(b"")
    arguments = ["convert-zero", str(run), str(tmp_path / "out.pt")]
    piped = ckpt(*arguments).expect(2).err
    error = ckpt(*arguments, "--json").json["error"]
    assert f"error: {error['path']}: {error['message']}\n" in piped

    monkeypatch.setattr("sys.stderr", screen := Screen())
    with pytest.raises(SystemExit):
        app(arguments)
    lines = screen.getvalue().splitlines()
    assert " ".join(lines).split() == piped.split()
    assert sum(str(run) in line for line in lines) == piped.count(str(run))
    assert all(str(run) in line for line in lines if len(line) > 40)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_is_grouped_and_cuts_nothing(name):
    shown, listed = ckpt(name, "--help").expect(0).out, ckpt("--help").expect(0).out
    assert max(map(len, (shown + listed).splitlines())) <= 80
    assert COMMANDS[name].help in " ".join(listed.split())
    for parameter in COMMANDS[name].params:
        assert parameter.hidden or parameter.help in " ".join(shown.split())
    assert re.match(rf"Usage: ckpt {name} \[OPTIONS\]( [A-Z]+(\.\.\.)?)+\n", shown)
    assert not re.search(r"x[<>]=", shown)
    groups = dict(re.findall(r"^(\w[\w ]*):\n((?:  .*\n)+)", shown, re.MULTILINE))
    assert "--json" in groups["Showing the result"]
    assert name == "prune" or "--tag" in groups["Finding the weights"]
    assert f"ckpt {name} " in groups["Examples"]


def test_values_in_any_letter_case(tmp_path):
    source, flags = corpus.source("z3-bf16-w2-tied"), ["--json", "--dry-run"]
    typed = ckpt("convert-zero", source, tmp_path / "out", *flags, "--tied", "DROP", "--format", "Torch").expect(0).json
    whole = ckpt("convert-zero", source, tmp_path / "out", *flags).expect(0).json
    assert (typed["format"], typed["tensors"]) == ("torch", whole["tensors"] - 1)
