"""Imports run one way, and heavy libraries stay out of start-up."""

import ast
import graphlib
import re
from collections import defaultdict

import pytest

from ckpt_cli.core.trainers import registry
from support import corpus
from support.cli import ckpt_process

PACKAGE = corpus.ROOT / "ckpt_cli"
# Each may import those before it.
LAYERS = [
    "core.records",
    *(
        "core.kinds",
        "core.errors",
        "core.hints",
        "core.limits",
        "core.formatting",
        "core.dtypes",
        "core.folding",
        "core.numbering",
    ),
    *("core.io", "core.data", "core.stream", "core.containers", "core.names", "core.adapters.keys"),
    *(
        "core.adapters.config",
        "core.models.rope",
        "core.models.config",
        "core.models.folders",
        "core.models.mapping.rules",
    ),
    *("core.models.architecture", "core.models.naming", "core.models.model", "core.table", "core.layouts"),
    *(
        "core.adapters.layers",
        "core.trainers",
        "core.models.quantized",
        "core.quantization",
        "core.health",
        "core.publish",
        "core.runs",
    ),
    *("core.models", "core.matching", "core.adapters", "core.transforms", "core.gguf", "core.writers"),
    *("core.options", "core.pipeline"),
    *("core.operations", "live", "api", "zero_to_fp32", "commands", "__main__"),
]
FRAMEWORKS = {"torch", "deepspeed", "transformers", "peft", "lightning"}


def name_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts)


MODULES = {name_of(path): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py") if path.stem != "__init__"}


def imported_by(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


GRAPH = {
    name: {each.removeprefix("ckpt_cli.") for each in imported_by(tree)} & MODULES.keys()
    for name, tree in MODULES.items()
}


def layer(module):
    return LAYERS.index(max((name for name in LAYERS if f"{module}.".startswith(f"{name}.")), key=len))


def test_imports_run_one_way():
    assert [
        (module, other) for module, others in GRAPH.items() for other in others if layer(other) > layer(module)
    ] == []
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(MODULES)


def test_no_two_classes_share_a_name():
    """A leading underscore does not set two names apart for a reader."""
    homes = defaultdict(list)
    for module, tree in MODULES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


def test_only_the_registry_and_live_engines_know_deepspeeds_layout():
    inside = {module for module in MODULES if module.startswith("core.layouts.deepspeed.")}
    users = {module for module, others in GRAPH.items() if others & inside} - inside
    assert {module for module in users if not module.startswith("live.")} == {"core.layouts.registry"}


def words_in_code(tree):
    """Its names and its strings. A comment or a docstring may give a trainer as an example."""
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if id(node) not in docstrings:
            yield from (value for _, value in ast.iter_fields(node) if isinstance(value, str))


def test_runs_and_prune_name_no_trainer():
    trainers = registry.TRAINERS
    modules = {type(each).__module__.removeprefix("ckpt_cli.") for each in trainers}
    names = {each.name for each in trainers} - {"trainer", "plain"}  # which are also ordinary words
    for each in trainers:
        names |= {*each.closing_files, *each.argument_files, *each.run_files, *each.other_pointer_files}
        names |= {*each.main_models, *each.other_models, *filter(None, [each.pointer_file, each.newest_alias])}
    names -= {"policy"}  # `prune` has one of its own
    pattern = re.compile(rf"(?<![a-z])({'|'.join(map(re.escape, sorted(names)))}|tracker|hugging)", re.IGNORECASE)
    checked = [module for module in MODULES if module.startswith(("core.runs.", "core.operations.prune."))]
    assert checked
    assert [(module, other) for module in checked for other in GRAPH[module] & modules] == []
    assert [
        (module, word) for module in checked for word in words_in_code(MODULES[module]) if pattern.search(word)
    ] == []


def test_only_live_imports_frameworks_and_only_commands_print():
    for module, tree in MODULES.items():
        packages = {name.partition(".")[0] for name in imported_by(tree)}
        assert module.startswith("live.") or not packages & FRAMEWORKS, module
        assert module.startswith("commands.") or not packages & {"rich", "typer"}, module


@pytest.mark.parametrize(
    ("command", "unwanted"),
    [
        (["inspect"], {"numpy", "ml_dtypes", "fsspec", "pydantic"}),
        (["convert-zero", "out.safetensors", "--dtype", "bf16"], {"ml_dtypes", "fsspec", "pydantic"}),
        (["restore"], {"ml_dtypes", "fsspec"}),
    ],
)
def test_heavy_libraries_are_not_imported(command, unwanted, tmp_path):
    prelude = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    result = ckpt_process(command[0], corpus.source("z2-bf16-w3"), *command[1:], prelude=prelude, cwd=tmp_path).expect(
        0
    )
    assert "ckpt_cli.core.runs.opening" in result.err.split()
    assert not set(result.err.split()) & (unwanted | FRAMEWORKS)
