"""What the manual of each release shows keeps working. Additions are allowed.

The samples are the releases' own answers, so a failure here is mended in the code and not in them. A break that is
meant goes into BREAKS, with the words of its row in CHANGELOG.md.
"""

import inspect
import re
import shutil
from typing import get_args

import pytest

from ckpt_cli.core.kinds import ProblemKind
from support import compatibility, corpus
from support.compatibility import RELEASES, released
from support.examples import run_examples

BREAKS = {
    "`schema_version` is 2": r"\.json\.schema_version: was 1, is 2",
    "The result for two argument files has no fields that only tensors fill": (
        r"^diff-state a.json b.yaml.*\.(layout|tag|key|shape|dtype|renamed|max_abs|rel_l2|metadata|layers|renames"
        r"|shape_mismatch|dtype_mismatch|not_compared|not_checkable): is gone"
    ),
    "has no `global_steps`, `complete` or `opened`": r"\.tags\[\d+\]\.(global_steps|complete|opened): is gone",
    "goes from the oldest step to the newest": r"\.tags: is in another order",
    "The warning `companion-kept` is called `config-kept`": r"^kinds\.companion-kept:",
    "A rule that matches no key is refused": r"^inspect z3 .* --strip-prefix blocks\.",
    "`load_into` raises `mismatch` unless the whole model loads": r"^load_into\.defaults\.strict:",
    "`resume` wants the level `full`": r"^resume\.defaults\.at_least:",
    "A safetensors output has `ckpt_crc32` in its metadata": r"^convert-zero z3 out --max_shard_size .*\.bytes: was",
    "and RoPE's older keys": r"^convert-zero trainer out\.json\.(files\[\d\]\.)?bytes: was",
    "no longer get the warning `frozen-not-saved`": (
        r"^convert-zero frozen out.safetensors --strict\.(code|json.(error|warnings))"
        r"|^inspect lora .*frozen-not-saved"
    ),
}
"""From the words of a row in the changelog to a pattern of the differences that the row explains."""
WORDS = {"message", "hint", "notes", "verdict", "reason", "description", "summary"}
MAY_CHANGE = WORDS | {"free_bytes", "freed_bytes", "needed_bytes", "modified"}
"""Words for people, and facts of the machine or of the files that this release would write."""
MAY_GROW = {"warnings", "problems", "verdicts"}


def roughly(old, new):
    return new if 0.98 * old <= new <= old else old


def differences(old, new, path="", field=None):
    """Where `new` does not keep the promise of `old`."""
    if field in MAY_CHANGE:
        if old and not (isinstance(new, type(old)) and (new or field == "notes")):
            yield f"{path}: was {old!r}, is {new!r}"
    elif isinstance(old, dict) and isinstance(new, dict):
        if old.get("format") in ("torch", "lightning"):  # a pickle may be spelled in fewer bytes
            old = old | {"bytes": roughly(old["bytes"], new["bytes"])}
            pairs = zip(old["files"], new["files"], strict=True)
            old["files"] = [one | {"bytes": roughly(one["bytes"], other["bytes"])} for one, other in pairs]
        for key, value in old.items():
            yield from differences(value, new[key], f"{path}.{key}", key) if key in new else [f"{path}.{key}: is gone"]
    elif isinstance(old, list) and isinstance(new, list) and field in MAY_GROW:
        for each in old:
            if all(any(differences(each, other)) for other in new):
                yield f"{path}: {each} is not in {new}"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        if field == "tags" and [each["name"] for each in old] != [each["name"] for each in new]:
            yield f"{path}: is in another order"
            old, new = (sorted(tags, key=lambda each: each["name"]) for tags in (old, new))
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")
    elif type(old) is not type(new) or new != (pytest.approx(old, 1e-5, 1e-9) if isinstance(old, float) else old):
        yield f"{path}: was {old!r}, is {new!r}"


def assert_kept(old, new, name=""):
    found = differences(old, new, name)
    assert [each for each in found if not any(re.search(pattern, each) for pattern in BREAKS.values())] == []


def each_of(sample):
    return [
        pytest.param(name, old, id=f"{release}-{name}")
        for release in RELEASES
        for name, old in released(release, sample).items()
    ]


@pytest.mark.parametrize("words", BREAKS)
def test_each_break_has_its_upgrade_step(words):
    (row,) = (line for line in (corpus.ROOT / "CHANGELOG.md").read_text().splitlines() if words in line)
    assert re.fullmatch(r"\| .+ \| .+ \|", row)


@pytest.mark.parametrize(
    ("new", "found"),
    [
        ({"n": 1, "rows": [1], "hint": "Other words.", "warnings": [{"kind": "b"}, {"kind": "a"}], "more": 0}, []),
        ({"n": True, "rows": [1, 2], "hint": None, "warnings": [{"kind": "b"}]}, [".n", ".rows", ".hint", ".warnings"]),
        ({"rows": [2], "hint": "Words.", "warnings": [{"kind": "a"}]}, [".n", ".rows[0]"]),
    ],
)
def test_the_comparison_allows_additions_and_nothing_else(new, found):
    old = {"n": 1, "rows": [1], "hint": "Words.", "warnings": [{"kind": "a"}]}
    assert [each.partition(":")[0] for each in differences(old, new)] == found


@pytest.mark.parametrize(("name", "old"), each_of("names"))
def test_names_are_there_and_calls_bind(name, old):
    found = compatibility.public(name)
    assert callable(found)
    if not old:
        return
    signature = inspect.signature(found)
    bound = signature.bind(*old["positional"], **dict.fromkeys(old["keywords"]))
    assert [bound.arguments.get(each) for each in old["positional"]] == old["positional"]
    defaults = {each.name: repr(each.default) for each in signature.parameters.values()}
    assert_kept(old["defaults"], defaults, f"{name}.defaults")


@pytest.mark.parametrize("release", RELEASES)
def test_flags_are_spelled_and_used_as_they_were(release):
    assert_kept(released(release, "flags"), compatibility.flags())


@pytest.mark.parametrize("release", RELEASES)
def test_no_kind_of_problem_is_gone(release):
    old = dict.fromkeys(released(release, "kinds")["problems"])
    assert_kept(old, dict.fromkeys(get_args(ProblemKind)), "kinds")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    compatibility.lay_out(folder)
    return folder


@pytest.fixture(scope="module")
def answers():
    """The releases share most invocations, and each is run once."""
    return {}


@pytest.mark.parametrize(("line", "old"), each_of("invocations"))
def test_exit_codes_and_json(line, old, inputs, answers, monkeypatch):
    monkeypatch.chdir(inputs)
    if line not in answers:
        answers[line] = compatibility.invoke(line)
    assert_kept(old, answers[line], line)


@pytest.mark.parametrize(("name", "old"), each_of("returned"))
def test_what_functions_return_and_raise(name, old, inputs, monkeypatch):
    monkeypatch.chdir(inputs)
    assert_kept(old, compatibility.returned(name), name)


@pytest.mark.parametrize("page", released("abd4c46", "examples"))
def test_python_examples_run(page, tmp_path, monkeypatch):
    """Those of the first release leave out their models and runs, so CALLS stands in for them."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(corpus.ROOT / "examples", "examples")
    run_examples(page, released("abd4c46", "examples")[page])
