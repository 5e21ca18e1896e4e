"""The manual's links lead somewhere, and the flags, functions, scripts and kinds that it names exist."""

import ast
import inspect
import re
import shlex
from typing import get_args

import pytest

import ckpt_cli
from ckpt_cli.core.kinds import NOTES, REFUSALS, WARNINGS, ProblemKind
from support import corpus
from support.cli import COMMAND, ckpt
from support.manual import PAGES, spans

# The changelog also speaks of what is gone.
CURRENT = [page for page in PAGES if page.name != "CHANGELOG.md"]
FLAG = r"(?<![\w-])--[a-z][\w-]+"
each_page = pytest.mark.parametrize("page", CURRENT, ids=lambda page: page.name)


def flags_of(command):
    return {"--help"}.union(*({*each.opts, *each.secondary_opts} for each in command.params))


def links_in(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in links_in(page):
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
        assert not anchor or anchor in anchors, f"{target.name}#{anchor}"


def test_a_front_page_leads_to_every_page():
    fronts = [corpus.ROOT / "README.md", corpus.ROOT / "CONTRIBUTING.md"]
    assert set(PAGES) <= {target for front in fronts for target, _ in links_in(front)} | {fronts[0]}


def test_pages_that_the_code_names_exist():
    source = "".join(path.read_text() for path in (corpus.ROOT / "ckpt_cli").rglob("*.py"))
    assert [name for name in re.findall(r"docs/[\w-]+\.md", source) if not (corpus.ROOT / name).exists()] == []


@each_page
def test_flags_in_the_text_are_those_of_their_command(page):
    of_other_programs = {"--nnodes", "--node-rank", "--hub-token", "--beside", "--converter", "--quick"}
    of_any_command = flags_of(COMMAND).union(*map(flags_of, COMMAND.commands.values()))
    for span in spans(page):
        first = span.removeprefix("ckpt ").split()[0]
        if first in COMMAND.commands:
            assert set(re.findall(FLAG, span)) <= flags_of(COMMAND.commands[first]), span
        elif first.startswith("--"):
            assert set(re.findall(FLAG, span)) <= of_any_command | of_other_programs, span
        else:
            assert not span.startswith("ckpt "), span


@pytest.mark.parametrize("name", ["", *COMMAND.commands])
def test_the_examples_in_help_parse(name):
    shown = ckpt(*name.split(), "--help").expect(0).out.partition("Examples:")[2].partition("Exit codes:")[0]
    examples = re.findall(r"ckpt ([^)\n]*)", shown)
    assert examples
    for command, *words in map(shlex.split, examples):
        assert name in ("", command)
        COMMAND.commands[command].make_context(command, words)


@each_page
def test_signatures_in_the_text_are_those_of_the_functions(page):
    from ckpt_cli import zero_to_fp32

    for span in spans(page):
        name, _, listed = span.removeprefix("ckpt_cli.").partition("(")
        owner = ckpt_cli if name in ckpt_cli.__all__ else zero_to_fp32
        if not listed.endswith(")") or not callable(function := getattr(owner, name, None)):
            continue
        before, _, after = listed.removesuffix(")").removesuffix(", ...").partition("*")
        call = ast.parse(f"f({before})", mode="eval").body
        keywords = [each.arg for each in call.keywords] + re.findall(r", (\w+)", after)
        inspect.signature(function).bind_partial(*call.args, **dict.fromkeys(keywords))


def test_scripts_are_described_and_those_described_exist():
    text = "".join(page.read_text() for page in CURRENT)
    named = set(re.findall(r"\b(?:scripts|tests)/[\w/.-]*\w", text))
    assert [name for name in named if not (corpus.ROOT / name).exists()] == []
    scripts = {f"scripts/{path.name}" for path in (corpus.ROOT / "scripts").iterdir() if path.is_file()}
    assert scripts - named == {"scripts/environment.sh"}


def test_every_kind_of_problem_is_explained_once():
    rows = re.findall(r"^\| (`.*?) \| \S", (corpus.ROOT / "docs/problems.md").read_text(), re.MULTILINE)
    assert sorted(kind for row in rows for kind in re.findall(r"`(.*?)`", row)) == sorted(get_args(ProblemKind))


@pytest.mark.parametrize(("title", "kinds"), [("Refusals", REFUSALS), ("Warnings", WARNINGS), ("Notes", NOTES)])
def test_each_kind_is_listed_under_its_class(title, kinds):
    section = (corpus.ROOT / "docs/problems.md").read_text().partition(f"\n## {title}\n")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `(.*?)`", section, re.MULTILINE)) == kinds


def test_the_architecture_names_every_package_and_only_modules_that_exist():
    page, package = corpus.ROOT / "docs/architecture.md", corpus.ROOT / "ckpt_cli"
    tables = page.read_text().partition("## Layers")[2].partition("\n## ")[0]
    parts = [each for each in (package / "core").iterdir() if each.suffix == ".py" or any(each.glob("*.py"))]
    assert [each.name for each in parts if f"`core/{each.stem}" not in tables] == ["__init__.py"]
    paths = {f"/{path.relative_to(corpus.ROOT)}" for path in package.rglob("*.py")}
    for name in re.findall(r"`((?!tests/)[\w/]+(?:\.py|/))`", tables):
        assert any(f"/{name}" in path for path in paths), name
