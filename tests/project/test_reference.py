"""The generated reference is current, and describes what the commands really print."""

import re

import pytest

from reference.fields import fields
from reference.page import PAGE, RESULTS, SAME_RESULT_AS, page
from support import corpus
from support.cli import COMMAND, ckpt

RUN = corpus.ROOT / "examples" / "run"
JOBS = {
    "inspect": [RUN, "--verify", "--stats", "--history"],
    "convert-zero": [RUN, "out"],
    "convert-zero --all-tags": [RUN, "step-{step}", "--all-tags"],
    "diff-state": [RUN, RUN, "--tag-a", "checkpoint-5", "--metadata"],
    "diff-state of argument files": [RUN / "checkpoint-5/trainer_state.json", RUN / "checkpoint-10/trainer_state.json"],
    "load-mismatch": [RUN, RUN, "--rename", "^model=body"],
    "restore": [RUN, "--to", "copy"],
    "average": [RUN, "--last", 2, "--output", "mean"],
    "prune": [RUN, "--keep-last", 1],
}
FIRST_WORDS = {bool: "boolean", int: "integer|number", float: "number", list: "list", dict: "object|map|\\[problem"}


def test_it_is_current():
    assert PAGE.read_text() == page(), "run scripts/write-reference"
    assert {title.split()[0] for title in RESULTS} | SAME_RESULT_AS.keys() == COMMAND.commands.keys()


def assert_described(value, path, types):
    """`types` gives each field's type by its path. An object whose fields it does not list is not looked into."""
    if isinstance(value, list):
        for member in value:
            assert_described(member, f"{path}[]", types)
    elif isinstance(value, dict):
        prefix = path and f"{path}."
        names = {each.removeprefix(prefix) for each in types if re.fullmatch(rf"{re.escape(prefix)}\w+", each)}
        if names:
            assert value.keys() == names, path
        for name in names:
            wanted = "null" if value[name] is None else FIRST_WORDS.get(type(value[name]), "string|`")
            stated = types[prefix + name]
            assert stated is None or re.search(rf"(^| or )({wanted}|any)", stated), prefix + name
            assert_described(value[name], prefix + name, types)


@pytest.mark.parametrize("title", RESULTS)
def test_it_has_the_fields_and_types_of_real_output(title, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = ckpt(title.split()[0], *JOBS[title], "--json").json
    del printed["schema_version"]
    assert_described(printed, "", {field.path: field.type for field in fields(RESULTS[title])})
