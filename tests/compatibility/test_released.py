"""What commit ea8fd22 offered still works, and what it stored still opens. Additions are allowed.

The samples are the release's own answers and files, so a failure here is mended in the code and not in them.
Where the release's answer was wrong, name it in CORRECTED with the reason.
"""

import json
import shutil
from pathlib import Path
from typing import get_args

import pytest
import torch
from safetensors.torch import load_file

import ckpt_cli
from ckpt_cli.core.kinds import ProblemKind
from support import compatibility, corpus
from support.cli import ckpt
from support.ranks import run_ranks

SAMPLES = Path(__file__).parent / "ea8fd22"
CORRECTED = {
    # No key has that prefix, and a rule that matches nothing is an error.
    "inspect z3 --include *.bias --strip-prefix blocks. --rename bias=b -q": (".code", ".json"),
    # One file of all that a partly frozen run saved is a right result.
    "convert-zero frozen out.safetensors --strict": (".code", ".json.error", ".json.warnings"),
}
"""For an invocation or a call: the start of each difference that is a correction."""
SAFER_DEFAULTS = {("load_into", "strict"): None, ("resume", "at_least"): "full"}
"""Defaults that gave a wrong model without an error. CHANGELOG.md has the upgrade step of each."""
# Words for people, and a fact of the machine.
MAY_CHANGE = {"message", "hint", "notes", "verdict", "reason", "description", "summary", "free_bytes"}
MAY_GROW = {"warnings", "problems", "verdicts"}


def released(name):
    return json.loads((SAMPLES / f"{name}.json").read_text())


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
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")
    elif type(old) is not type(new) or new != (pytest.approx(old, 1e-5, 1e-9) if isinstance(old, float) else old):
        yield f"{path}: was {old!r}, is {new!r}"


def assert_kept(old, new, name=None):
    assert [each for each in differences(old, new) if not each.startswith(CORRECTED.get(name, ()))] == []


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


@pytest.mark.parametrize("name", released("exported"))
def test_every_released_call_still_binds(name):
    now = compatibility.exported()[name]
    for method, old in released("exported")[name].items():
        new = {each["name"]: (index, each) for index, each in enumerate(now[method])}
        for index, parameter in enumerate(old):
            place, kept = new.pop(parameter["name"])
            assert kept["kind"] in (parameter["kind"], "POSITIONAL_OR_KEYWORD"), kept
            assert parameter["kind"] == "KEYWORD_ONLY" or place == index, kept
            default = SAFER_DEFAULTS.get((name, parameter["name"]), parameter.get("default"))
            assert "default" not in parameter or kept["default"] == default, kept
        assert all("default" in each or each["kind"].startswith("VAR") for _, each in new.values()), new


def test_flags_are_spelled_and_used_as_they_were():
    assert_kept(released("flags"), compatibility.flags())


def test_no_kind_of_problem_is_gone():
    assert set(released("kinds")["problems"]) - set(get_args(ProblemKind)) == set()


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    compatibility.lay_out(folder)
    return folder


@pytest.mark.parametrize("line", released("invocations"))
def test_exit_codes_and_json(line, inputs, monkeypatch):
    monkeypatch.chdir(inputs)
    assert_kept(released("invocations")[line], compatibility.invoke(line), line)


@pytest.mark.parametrize("name", released("returned"))
def test_what_functions_return_and_raise(name, inputs, monkeypatch):
    monkeypatch.chdir(inputs)
    assert_kept(released("returned")[name], compatibility.shown(compatibility.CALLS[name]()), name)


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(SAMPLES / "stored", tmp_path / "stored"))


@pytest.mark.parametrize(
    ("name", "made_from"),
    [
        *((name, "z2") for name in ("model.safetensors", "model.pt", "safetensors-shards", "torch-shards", "resized")),
        ("lightning.ckpt", "lightning"),
    ],
)
def test_outputs_open_whole(name, made_from, stored):
    assert ckpt("inspect", stored / name, "--verify", "--json").expect(0).kinds("warnings") == []
    corpus.assert_same_bits(ckpt_cli.load_state_dict(stored / name), corpus.expected(compatibility.INPUTS[made_from]))


def test_an_adapter_opens_whole(stored):
    file = stored / "adapter/adapter_model.safetensors"
    corpus.assert_same_bits(ckpt_cli.load_state_dict(stored / "adapter"), load_file(file))


def test_a_resized_tag_keeps_its_moments_and_can_be_resized_back(stored):
    source = corpus.source(compatibility.INPUTS["z2"])
    ckpt("restore", stored / "resized", "--to", stored / "back", "--world-size", 3, "--stage", 2).expect(0)
    for run in ("resized", "back"):
        ckpt("diff-state", source, stored / run, "--optimizer").expect(0)


@pytest.mark.parametrize(("name", "step", "dtype"), [("restore", 2, torch.bfloat16), ("restore_backup", 1, None)])
def test_saved_files_open_whole(name, step, dtype, stored):
    found = ckpt_cli.load_checkpoint(stored / f"save/{name}.pt")
    corpus.assert_same_bits(found["state_dict"], compatibility.small_model().to(dtype).state_dict())
    assert found["global_step"] == step
    assert ckpt_cli.tensor_to_object(found["extra"]) == {"seen": {step}, "name": b"x"}


def assert_goes_on(found, uninterrupted, start):
    assert (found["start"], found["level"]) == (start, "full")
    assert found["losses"] == pytest.approx(uninterrupted["losses"][start:], rel=1e-4)


@pytest.mark.parametrize("start", [4, 2], ids=["primary", "backup"])
def test_a_restorer_goes_on_as_the_release_did(start, stored):
    if start == 2:
        (stored / "restorer-torch/restore.pt").unlink()
    found = compatibility.restorer_loop(stored / "restorer-torch", 7, seed=1)
    assert_goes_on(found, released("training")["torch"], start)


def test_a_restorer_of_an_engine_goes_on_as_the_release_did(stored):
    ranks = run_ranks(compatibility.restorer_loop, "restorer-engine", 7, 2, 1, folder=stored)
    for found, uninterrupted in zip(ranks, released("training")["engine"], strict=True):
        assert_goes_on(found, uninterrupted, 4)
