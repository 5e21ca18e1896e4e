"""The functions do what the commands do, and their results are the commands' JSON."""

import dataclasses
import inspect
import json
import re
import subprocess
import sys
import typing
from collections.abc import Mapping

import pytest
import typer

import ckpt_cli
from ckpt_cli.commands.app import app
from support import corpus
from support.cli import ckpt

THREE_TAGS = "z2-bf16-w2-three-tags"
FUNCTIONS = {"inspect": "inspect", "convert-zero": "convert", "diff-state": "diff", "restore": "restore"}
FUNCTIONS |= {"average": "average", "prune": "prune", "export": "export", "load-mismatch": "load_mismatch"}
ONLY_FLAGS = {
    "inspect": {"all", "tensors", "optimizer", "force", "no_fsync", "strict"},
    "average": set(),
    "export": {"distributed"},
    "load-mismatch": {"all"},
    "prune": {"all", "force", "no_fsync"},
    "convert-zero": {"distributed", "safe_serialization"},
    "diff-state": {"all", "force", "no_fsync"},
    "restore": {"print_path"},
}
CALLS = {
    "inspect run --verify --stats --tag best --exclude *bias": lambda: ckpt_cli.inspect(
        "run", verify=True, stats=True, tag="best", exclude="*bias"
    ),
    "inspect run": lambda: ckpt_cli.inspect("run"),
    "convert-zero run out -t best --dtype bf16 --max-shard-size 600 --force --exclude head.*": lambda: ckpt_cli.convert(
        "run", "out", tag="best", dtype="bf16", max_shard_size=600, force=True, exclude=["head.*"]
    ),
    "diff-state run run --tag-a best --tag global_step9 --metadata": lambda: ckpt_cli.diff(
        "run", "run", tag_a="best", tag="global_step9", metadata=True
    ),
    "load-mismatch run run --tag best --model-tag global_step9 --exclude head.*": lambda: ckpt_cli.load_mismatch(
        "run", "run", tag="best", model_tag="global_step9", exclude="head.*"
    ),
    "diff-state new.json old.json": lambda: ckpt_cli.diff("new.json", "old.json"),
    "restore run --args new.json --ignore-arg x": lambda: ckpt_cli.restore("run", args="new.json", ignore_arg="x"),
    "restore run --to three --world-size 3 --force": lambda: ckpt_cli.restore(
        "run", to="three", world_size=3, force=True
    ),
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Its `latest` names a damaged tag."""
    monkeypatch.chdir(tmp_path)
    run = corpus.copy_of(THREE_TAGS, tmp_path)
    corpus.only(run / "global_step10", "*rank_1*").write_bytes(b"")
    for path, content in (("new.json", {"lr": 2, "x": 0}), ("old.json", {"lr": 1}), ("run/args.json", {"lr": 1})):
        (tmp_path / path).write_text(json.dumps(content))
    return run


@pytest.mark.parametrize("command", FUNCTIONS)
def test_keywords_are_named_as_the_flags(command):
    options = [each for each in typer.main.get_command(app).commands[command].params if each.opts[0].startswith("--")]
    flags = {each.opts[0][2:].replace("-", "_") for each in options} - {"report", "json", "quiet", "debug"}
    parameters = inspect.signature(getattr(ckpt_cli, FUNCTIONS[command])).parameters.values()
    keywords = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert keywords.keys() - {"progress", "workers"} == flags - ONLY_FLAGS[command]
    for option in (each for each in options if not each.required):
        assert (keywords.get(option.name, option.default) or None) == (option.default or None), option.name


def test_a_keyword_that_is_no_flag_is_an_error():
    with pytest.raises(TypeError, match="tags"):
        ckpt_cli.convert("run", "out", tags="best")
    with pytest.raises(TypeError, match="keep_last"):
        ckpt_cli.prune("run")


def test_a_type_checker_knows_the_keywords(tmp_path):
    calls = [
        'convert("a", "b", dtype="bf16", exclude="x")',
        'convert("a", "b", forse=True)',
        'prune("a", keep_last="2")',
    ]
    (tmp_path / "user.py").write_text("import ckpt_cli\n" + "".join(f"ckpt_cli.{each}\n" for each in calls))
    command = [sys.executable, "-m", "mypy", "--strict", tmp_path / "user.py"]
    found = subprocess.run(command, cwd=corpus.ROOT, capture_output=True, text=True).stdout
    assert re.findall(r"user\.py:(\d+): error", found) == ["3", "4"]


def records_in(value, fields):
    """Each record, where every field that the JSON has must be an attribute."""
    if isinstance(fields, dict) and dataclasses.is_dataclass(value) and not isinstance(value, ckpt_cli.Location):
        yield value
        for name, member in fields.items():
            yield from records_in(getattr(value, name), member)
    elif isinstance(fields, dict) and isinstance(value, Mapping):
        for name, member in fields.items():
            yield from records_in(value[name], member)
    elif isinstance(fields, list):
        for pair in zip(value, fields, strict=True):
            yield from records_in(*pair)


@pytest.mark.usefixtures("run")
@pytest.mark.parametrize("line", CALLS)
def test_a_result_is_the_commands_json_in_exported_types(line, capfd):
    result = CALLS[line]()
    assert capfd.readouterr() == ("", "")
    printed = ckpt(*line.split(), "--json").json
    assert printed.pop("schema_version") == 2
    assert ckpt_cli.as_json(result) == printed
    types = {type(record) for record in records_in(result, printed)}
    assert len(types) > 1
    assert types <= {getattr(ckpt_cli, name) for name in ckpt_cli.__all__}
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.warnings = ()


def classes_in(hint):
    yield from [hint] if isinstance(hint, type) and hint.__module__.startswith("ckpt_cli") else []
    for argument in typing.get_args(hint):
        yield from classes_in(argument)


def test_every_hint_resolves_and_every_returned_type_is_exported():
    exported = {getattr(ckpt_cli, name) for name in ckpt_cli.__all__}
    returned = set()
    for value in exported:
        returned.update(classes_in(typing.get_type_hints(value).get("return")))
        for name, member in vars(value).items():
            function = getattr(member, "fget", None) or getattr(member, "func", member)  # of a property
            if inspect.isfunction(function) and not name.startswith("_"):
                typing.get_type_hints(function)
    assert ckpt_cli.Restoration in returned
    assert returned - exported == set()


def test_they_need_no_torch_and_importing_the_package_loads_nothing(run):
    script = """
import sys
sys.modules["torch"] = sys.modules["rich"] = sys.modules["typer"] = None
import ckpt_cli
assert not [name for name in sys.modules if name.startswith("ckpt_cli.")]
assert ckpt_cli.inspect("run").problems
assert "numpy" not in sys.modules
path = ckpt_cli.restore("run", apply=True).path
ckpt_cli.convert("run", "out.pt", strict=True)
assert ckpt_cli.restore("run", model="out.pt").level == "full"
assert ckpt_cli.diff(path, "out.pt").equal and path.endswith("best")
assert ckpt_cli.open_checkpoint("out.pt").read("embed.weight", 0).any()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert (run / "latest").read_text() == "best"


@pytest.mark.parametrize(
    "flags", [{"world_size": 0}, {"world_size": 2.5}, {"stage": 4}, {"stage": "2"}, {"jobs": 0}, {"apply": True}]
)
def test_values_that_the_command_line_would_refuse(flags, run):
    before = corpus.snapshot(run.parent)
    with pytest.raises(ckpt_cli.CkptError) as raised:
        ckpt_cli.restore(run, to="copy", **flags)
    assert raised.value.kind == "usage"
    assert corpus.snapshot(run.parent) == before


def test_strict_raises_and_progress_adds_up(run, tmp_path):
    class Meter:
        left = advanced = 0

        def begin(self, label, total_nbytes):
            self.left += total_nbytes

        def advance(self, nbytes):
            self.advanced += nbytes

    with pytest.raises(ckpt_cli.StrictError, match="matches no key"):
        ckpt_cli.convert(run / "best", tmp_path / "out.pt", exclude="nothing", strict=True)
    assert not (tmp_path / "out.pt").exists()
    ckpt_cli.inspect(run / "best", stats=True, jobs=1, progress=(meter := Meter()))
    assert meter.advanced == meter.left > 0
