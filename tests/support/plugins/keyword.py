"""Lets `-k` skip the test files that cannot match, whose imports of torch and transformers take many seconds."""

import re
from pathlib import Path

import pytest

from support import corpus

SKIPPED = pytest.StashKey[set[Path]]()
BODY = re.compile(r"^(def \w+)\(.*\n(?:[ )].*\n|\n)*", re.MULTILINE)


def outline_of(path):
    """The text that a file's test ids come from: its path, and all that stands outside the bodies of functions."""
    outline = f"{path.relative_to(corpus.ROOT)}\n" + BODY.sub(r"\1\n", path.read_text())
    if "corpus.cases(" in outline:
        outline += " ".join(corpus.cases())
    return outline.lower()


def files_without(expression):
    """The test files that mention no word of a `-k` expression. It is empty where that could hide a match."""
    words = set(re.findall(r"[^\s()\[\]]+", expression.lower())) - {"and", "or"}
    if not words or words & {"not", "live", "slow"}:
        return set()
    outlines = {path: outline_of(path) for path in (corpus.ROOT / "tests").rglob("test_*.py")}
    mentions = [{path for path, outline in outlines.items() if word in outline} for word in words]
    if not all(mentions):  # the word can only be in an id that is computed
        return set()
    return outlines.keys() - set().union(*mentions)


def pytest_configure(config):
    has_paths = config.args_source is pytest.Config.ArgsSource.ARGS
    config.stash[SKIPPED] = set() if has_paths else files_without(config.option.keyword)


def pytest_ignore_collect(collection_path, config):
    return collection_path in config.stash[SKIPPED] or None
