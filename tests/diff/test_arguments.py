import argparse
import json

import pytest
import torch

from ckpt_cli.core.operations.diff.settings import compare_settings
from support import corpus
from support.cli import ckpt
from support.small_models import Net, names

ARGUMENTS = {"lr": 0.001, "name": "café", "zero": {"stage": 2, "local_rank": 0}, "betas": [0.9, 0.99], "on": "no"}
AS_JSON = json.dumps(ARGUMENTS, indent="\t", ensure_ascii=False)
AS_YAML = "# run\nlr: 1e-3\nname: café\nzero:\n  stage: 2\n  local_rank: 0\nbetas: [0.9, 0.99]\non: no\n"


@pytest.fixture
def run(tmp_path):
    def run(content, *flags, reference=AS_JSON, name=None):
        """Unless it is named, content with a quoted key is saved as JSON, and any other as YAML."""
        raw = content if isinstance(content, bytes) else content.encode()
        other = tmp_path / (name or ("b.json" if b'":' in raw else "b.yaml"))
        (tmp_path / "a.json").write_bytes(reference.encode())
        other.write_bytes(raw)
        return ckpt("diff-state", tmp_path / "a.json", other, "--json", *flags)

    return run


@pytest.mark.parametrize("text", [AS_JSON, AS_YAML])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(run, text, encoding, newline):
    assert run(text.replace("\n", newline).encode(encoding)).expect(0).json["compared"] == 6


@pytest.mark.parametrize(
    ("name", "text"),
    [("b.YML", AS_YAML), ("b.Yaml", "# as GPT-NeoX has it\n" + AS_JSON), ("b.JSON", AS_JSON), ("b", AS_JSON)],
)
def test_the_suffix_chooses_the_parser(run, name, text):
    assert run(text, name=name).expect(0).json["compared"] == 6


@pytest.mark.parametrize(("name", "has_hint"), [("b.json", False), ("b.txt", True)])
def test_yaml_under_another_suffix_is_not_guessed(run, name, has_hint):
    error = run(AS_YAML, name=name).expect(2).json["error"]
    assert (error["kind"], ".yaml" in (error["hint"] or "")) == ("bad-settings", has_hint)


@pytest.mark.parametrize("text", [AS_JSON, AS_YAML])
@pytest.mark.parametrize(
    ("encoding", "place"), [("utf-16", "line 1 has the byte 0xff"), ("cp1252", "line 3 has the byte 0xe9")]
)
def test_another_encoding_is_refused_and_not_guessed(run, text, encoding, place):
    error = run(text.encode(encoding)).expect(2).json["error"]
    assert (error["kind"], error["message"]) == ("bad-settings", f"is not UTF-8 text: {place}")


def test_python_2_strings_that_do_not_decode_stay_different(tmp_path):
    for name, value in (("a", b"\x81"), ("b", b"\x8d")):
        torch.save({"split": "MARK"}, tmp_path / name, _use_new_zipfile_serialization=False)
        saved = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(saved.replace(b"X\x04\0\0\0MARK", b"U\x01" + value))
    assert names(ckpt("diff-state", tmp_path / "a", tmp_path / "b", "--json").expect(1).json["changed"]) == ["split"]
    assert "split" in ckpt("diff-state", tmp_path / "a", tmp_path / "b").expect(1).out


@pytest.mark.parametrize(
    "text",
    [
        "// saved by hand\n" + AS_JSON.replace('"no"', '"no", /* last */ // "x": 1'),
        "---\n" + AS_YAML.replace("[0.9", "!!python/tuple [0.9").replace("zero:", "zero: !!python/object:a.B"),
        AS_YAML.replace("  stage: 2", "  <<: {stage: &two 2}"),
    ],
)
def test_comments_tags_and_merges(run, text):
    run(text).expect(0)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_comment_changes_no_value(run, newline):
    values = {"url": "s3://a/*b*/", "face": "\U0001f600", "big": 10**30, "lr": 1e-8, "clip": float("inf"), "end": ",]"}
    plain = json.dumps(values)
    assert run(f"// by hand{newline}{plain[:-1]},{newline}}}", reference=plain).expect(0).json["compared"] == 6


def test_a_tag_runs_nothing(run, tmp_path):
    found = run(f"lr: !!python/object/apply:os.mkdir ['{tmp_path}/made']").expect(1).json
    assert found["changed"][0]["b"] == [f"{tmp_path}/made"]
    assert not (tmp_path / "made").exists()


def test_keys_only_shows_values_and_fails_on_keys(run):
    changed = AS_YAML.replace("1e-3", "3e-4")
    run(changed).expect(1)
    found = run(changed, "--keys-only").expect(0).json
    assert found["changed"] == [{"name": "lr", "a": 0.001, "b": 0.0003}]
    fewer = AS_YAML.replace("  local_rank: 0\n", "")
    assert names(run(fewer, "--keys-only").expect(1).json["only_in_a"]) == ["zero.local_rank"]
    for glob in ("local_rank", "zero.local_rank", "zero", "*_rank"):
        run(fewer, "--exclude", glob).expect(0)
    run(changed, "--include", "zero").expect(0)
    run(AS_YAML.replace("lr:", "rate:"), "--rename", "^rate$=lr").expect(0)


def test_values_that_look_alike_are_spelled_out(tmp_path):
    (tmp_path / "a").write_text('{"name": "a b"}')
    (tmp_path / "b").write_text('{"name": "a\\u00a0b"}')
    assert '"a\\u00a0b"' in ckpt("diff-state", tmp_path / "a", tmp_path / "b").expect(1).out


def test_there_are_no_fields_that_only_tensors_fill(run, tmp_path):
    found = run(AS_YAML + "seed: 1").json
    assert found.keys() == {
        *("schema_version", "equal", "verdict", "verdicts", "a", "b", "compared"),
        *("only_in_a", "only_in_b", "changed", "notes", "warnings"),
    }
    assert (found["a"], found["only_in_b"]) == ({"path": str(tmp_path / "a.json")}, [{"name": "seed"}])


BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{', '.join([f'*a{n}'] * 9)}]}}\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "kind", "detail"),
    [
        ('{"lr": 1, "lr": 2}', "bad-settings", "'lr' twice"),
        ('{"lr": 1, /* or */ "lr": 2}', "bad-settings", "'lr' twice"),
        ("lr: 1\nlr: 2", "bad-settings", "line 2"),
        ('{"lr": 1\n "x": None}', "bad-settings", "line 2"),
        ("a: 1\n---\nb: 2", "bad-settings", "another document"),
        ("just words", "bad-settings", "one plain value"),
        ("# nothing", "bad-settings", "nothing"),
        (BOMB, "limit", "aliases"),
        ("a: &a [*a]", "limit", "nesting"),
        ("[" * 5000, "limit", "nesting"),
        (b"\x89HDF\x03\x00\x00\x00" * 9, "not-a-checkpoint", "HDF5"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused(run, text, kind, detail):
    error = run(text).expect(2).json["error"]
    assert error["kind"] == kind
    assert detail in error["message"]


def test_nothing_left_is_not_equal(run):
    assert run("{}", reference="{}").expect(2).kinds("error") == ["nothing-to-compare"]
    assert run(AS_YAML, "--exclude", "*").expect(2).kinds("error") == ["nothing-to-compare"]


def test_values_keep_their_kinds():
    nan = float("nan")
    a = {"same": 1, "nan": nan, "flag": True, "text": "1", "list": [1, 2], "groups": [{"lr": 1}], "section": {"x": 1}}
    b = {"same": 1.0, "nan": nan, "flag": 1, "text": 1, "list": [2, 1], "groups": [{"lr": 2}], "section": None}
    assert [each.name for each in compare_settings(a, b).changed] == ["flag", "text", "list", "groups.0.lr", "section"]


def test_training_args():
    a, b = (corpus.CORPUS / f"hf-gpt2-tied-z{n}/ckpt/checkpoint-4/training_args.bin" for n in (2, 3))
    ckpt("diff-state", a, a).expect(0)
    changed = {each["name"]: each for each in ckpt("diff-state", a, b, "--json").expect(1).json["changed"]}
    assert (changed["bf16"]["a"], changed["bf16"]["b"]) == (False, True)
    assert ckpt("diff-state", a, corpus.source("z2-fp32-w1"), "--json").expect(2).kinds("error") == [
        "nothing-to-compare"
    ]


def test_a_saved_namespace_against_json(run, tmp_path):
    torch.save(argparse.Namespace(**ARGUMENTS), tmp_path / "args.bin")
    run((tmp_path / "args.bin").read_bytes()).expect(0)


def test_a_pickled_module_is_not_taken_for_arguments(tmp_path):
    for name in "ab":
        torch.save(Net(), tmp_path / name)
    assert ckpt("diff-state", tmp_path / "a", tmp_path / "b", "--json").expect(2).json["error"]["kind"] == "no-weights"
